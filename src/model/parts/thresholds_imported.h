/* Evidence from elsewhere. */

/* One run of a timeline counts as cut short if the other has at least this many more unpaired ops
 * at its end. Chosen: more than a few calls that log or save, and less than a training step. */
#define FD_CUT_SHORT_OPS 32

/* A timeline without a difference proves nothing if more than this share of its signatures are
 * blind. Chosen: the majority. */
#define FD_MOST_BLIND_SHARE 0.5
