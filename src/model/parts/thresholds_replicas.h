/* Replicas. */

/* A parameter starts constant if its norm is this close, relatively, to that of its largest element
 * repeated. Chosen: well above the rounding of a norm, and well below what random values give. */
#define FD_CONSTANT_START_TOLERANCE 1e-3

/* Copies that are closer than this when first seen are one parameter that has drifted already.
 * Independent shards are sqrt(2) apart, and the sketch is not wrong by that much. Chosen. */
#define FD_NEAR_START_GAP 0.25

/* That test needs values that look random: the largest must be this many times the root mean
 * square. A constant has 1 and uniform noise sqrt(3); chosen between the two. */
#define FD_LEAST_START_SPREAD 1.4

/* It also needs this many elements, since a few random values can be close by chance. Chosen. */
#define FD_FEWEST_START_ELEMENTS 16
