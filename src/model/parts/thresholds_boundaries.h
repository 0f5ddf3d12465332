/* Boundaries. */

/* The default tolerances across layouts, by the shortest dtype of the more precise run. Chosen:
 * each leaves room for several steps of that dtype's rounding. */
#define FD_TOLERANCE_FLOAT32 1e-4
#define FD_TOLERANCE_FLOAT16 0.02
#define FD_TOLERANCE_BFLOAT16 0.1
#define FD_TOLERANCE_FLOAT8 0.25

/* Rounding grows by a few times from one step to the next, so an error that grows by more than this
 * is a fault. Chosen. */
#define FD_STEP_GROWTH 10.0

/* An error is taken to grow by less than this on its way to training state, so a boundary whose
 * error is smaller still is not what made the state differ. Chosen. */
#define FD_MOST_AMPLIFICATION 100.0

/* To clear the modules inside it, a module's output must agree this many times better than the
 * limit of rounding, since it may only have diluted their error. Chosen. */
#define FD_CONTAINMENT_MARGIN 5.0

/* Rounding can flip a ReLU or a top-k, and one flip among many elements moves a tensor by less than
 * this. Chosen. */
#define FD_LARGEST_FLIP 0.03

/* How far Adam can move two copies of a parameter apart on noise alone, in sums of the learning
 * rates so far. If every element is noise, they may go opposite ways at each step. */
#define FD_NOISE_SHARE_OF_VECTOR 2.0

/* The same for a matrix, of which few elements are noise, and more in a shorter dtype. Chosen. */
static inline double fd_noise_share_of_matrix(double rounding) { return 0.25 + 3 * sqrt(rounding); }

/* A tensor whose root mean square is this close to its largest magnitude is a constant. The margin
 * is chosen, for the rounding of a norm that is stored as float32. */
#define FD_CONSTANT_TENSOR_RATIO 0.999

/* The ratio of two scalars, which are doubles, is a whole number within this. Chosen. */
#define FD_WHOLE_RATIO_SLACK 1e-9

/* A report prints six digits of a magnitude, so it calls two that are nearer than this alike. */
#define FD_ALIKE_MAGNITUDES 1e-5

/* In a light run, a collective of up to this many elements is taken for figures that the job logs,
 * such as timings, which differ in any two runs. Chosen. */
#define FD_MOST_LOGGED_ELEMENTS 4
