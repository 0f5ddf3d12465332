/* Every number that decides what the analysis concludes, each with its reason. Limits on time,
 * memory and the length of lists are no thresholds, and stand beside the code that they bound. */
#ifndef FD_MODEL_THRESHOLDS_H
#define FD_MODEL_THRESHOLDS_H

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "trace/describe.h"

/* Sizes of errors. */

/* A sketch is stored as float32, so it cannot measure a smaller relative error. Reports say "under
 * 1e-6" below it, unless the error is exact. */
#define FD_ERROR_FLOOR 1e-6

/* The least that counts as rounding, since a long sum in float32 gathers many roundings. */
#define FD_LEAST_ROUNDING_LIMIT 1e-5

/* Ops on a short dtype accumulate in float32, so each run rounds a result only once. */
#define FD_ROUNDING_EPSILONS 2.0

/* Where an error grows by more than this, it is not just passed on. Chosen; `make accuracy` has no
 * false alarm with it. */
#define FD_JUMP_FACTOR 100.0

/* The largest relative error that rounding in this dtype explains. */
static inline double fd_rounding_limit(fd_dtype dtype) {
    return fd_dtype_is_float(dtype)
               ? fmax(FD_LEAST_ROUNDING_LIMIT, FD_ROUNDING_EPSILONS * fd_dtype_epsilon(dtype))
               : 0;
}

/* Whether an op's error is far more than its inputs' error accounts for. */
static inline bool fd_is_jump(double input_error, double output_error, fd_dtype dtype) {
    return !isnan(input_error) && fd_dtype_is_float(dtype) &&
           output_error > fd_rounding_limit(dtype) &&
           output_error > FD_JUMP_FACTOR * fmax(input_error, FD_ERROR_FLOOR);
}

/* Boundaries. */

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

/* Two tensors that hold the same elements in another order have norms this close: the rounding of a
 * float32 sum of squares, with a margin. A cast adds its epsilon. */
#define FD_SAME_NORM 1e-5

/* They hold them in the same order if their error is below this. A cast to float8 stays under it,
 * and another order gives about 1.4. */
#define FD_SAME_ORDER_ERROR 0.1

/* The ratio of two scalars, which are doubles, is a whole number within this. Chosen. */
#define FD_WHOLE_RATIO_SLACK 1e-9

/* Two layouts reduce their losses alike if that brings them this near. A wrong reduction is off by
 * a factor of 2 or more, and most faults move a loss by far less. Chosen. */
#define FD_NEAR_LOSS_GAP 0.25

/* A report prints six digits of a magnitude, so it calls two that are nearer than this alike. */
#define FD_ALIKE_MAGNITUDES 1e-5

/* A collective or a Python read of up to this many elements is taken for figures that the job logs,
 * such as timings, which differ in any two runs. Chosen. */
#define FD_MOST_LOGGED_ELEMENTS 4

/* A tensor of up to this many elements that no weight has touched is taken for Python's numbers,
 * such as clock readings, where it lies beside a value that is read out. Chosen. */
#define FD_MOST_PACKED_NUMBERS 16

/* Rounding against faults. "Healthy" means the healthy pairs of bench/rounding.py with seeds 0 to
 * 2, on which these were set. docs/reference/benchmarks.md has the results on another seed, and on
 * other models. */

/* Of the steps that agree to the bit before the walk's first finding, so many are judged at either
 * end. They only teach which code has passed, and few loops take longer to run all theirs. Chosen.
 */
#define FD_EQUAL_STEPS_JUDGED 16

/* The least error that a step is taken to have, in epsilons of its shortest dtype. One rounding
 * errs by at most half an epsilon, and by about a quarter on average. */
#define FD_FLOOR_EPSILONS 0.25

/* An error may be this many times the largest before it. In nine of ten healthy pairs the largest
 * such jump is under 1.3 in float32 and under 3.8 in bfloat16; the rest have flips or noisy biases.
 */
#define FD_JUMP_LIMIT 6.0

/* A deviation is undecided from its limit on, and a fault from this many times its limit. */
#define FD_FAULT_SCORE 2.0

/* Behind a fault, an error of this many times its limit may be a further origin. The consequences
 * of the single faults of bench/rounding.py reached 2.8. */
#define FD_FURTHER_JUMP 10.0

/* A norm may move by this many times what an error without a direction moves it, by this many times
 * the floor, and by this many times the largest gain before it. With these, nine of ten healthy
 * pairs stay under 0.6 of the limit. */
#define FD_GAIN_LIMIT 3.0
#define FD_GAIN_FLOOR 2.0
#define FD_GAIN_GROWTH 3.0

/* The errors of one row, or of one channel, move together. So no tensor counts as having more
 * independent errors than this. Chosen. */
#define FD_MOST_INDEPENDENT_ERRORS 1024.0

/* A vector's gradient whose norm rests on no more elements than this has no gain apart from their
 * errors. In pretrained GPT-2, that of the last norm rests on 6, and moves by 9% between two
 * attention kernels in bfloat16. This one was set on seed 1. */
#define FD_FEW_OUTLIERS 8.0

/* A gradient's terms are taken to be at least this share of a typical gradient. That of a bias in
 * front of a norm, which is all noise, then passes in every healthy pair. */
#define FD_CANCELLING_SHARE 0.3

/* How many times larger the gain of a vector's gradient may be in a short dtype; its error gets the
 * root of this. PyTorch's LayerNorm on the CPU has reached three times the usual limit. */
#define FD_LONG_SUM_FACTOR 4.0

/* Two updates may differ by this many times what updates.c estimates. The most in a healthy pair
 * was 5.3. */
#define FD_UPDATE_LIMIT 8.0

/* A gradient with a larger error than this may be nothing but noise. Chosen. */
#define FD_ALL_NOISE_ERROR 0.5

/* Two results that are nearer than this are taken for the same value. Unrelated ones are 1.4 apart.
 */
#define FD_SMALL_EFFECT 0.25

/* Indices that differ by more than this are other choices altogether, and no flips. Chosen: half of
 * what unrelated ones give. */
#define FD_MOST_FLIPPED 0.7

/* The margin between the estimate of a flip's error and what it is allowed. What follows a flip
 * also hands on no more than this many times the step's typical error; with 1, one more of 54
 * healthy mixtures of experts was undecided. */
#define FD_FLIP_MARGIN 2.0

/* A module's output may differ harmlessly only by at least this much; a smaller error could have
 * been diluted on its way to the results. If they show less than a tenth of it, it is undecided.
 * Both chosen. */
#define FD_LEAST_HARMLESS_ERROR 0.01
#define FD_UNCONFIRMED_RATIO 10.0

/* Once rounding has grown to this, FD_JUMP_LIMIT would pass unrelated values. */
#define FD_LARGEST_JUDGED_ERROR 0.3

/* An op accounts for a boundary's error if its own change is within this factor of it. A sketch
 * estimates each within a factor of 2. */
#define FD_CHANGE_MATCH 3.0

/* Healthy code has factors near 1 in its formulas, such as the 0.80 and 1.13 of GELU. None in a
 * healthy pair was nearer than this. */
#define FD_LARGEST_STRAY_FACTOR 0.06

/* Below this score, a gain is too likely an accident for an op that matches it to make it a fault.
 * Chosen. */
#define FD_CORROBORATED_SCORE 0.05

/* The scores up to which code that has passed before is excused: for an error below the first
 * number, and for a larger one. Healthy float32 pairs have reached 10 after an Adam step and in a
 * recurrent net whose gradient was exploding, and bfloat16 pairs 3 by gain. */
#define FD_LARGEST_GROWN_ERROR 1e-3
#define FD_KNOWN_CODE_SCORE 16.0
#define FD_KNOWN_CODE_SCORE_IF_LARGE 2.0

/* Audits. */

/* An op may be off by this many roundings of its result and its inputs, and one more for each
 * square root of the terms in its sums. bench/audit.py measures how near healthy ops come. */
#define FD_AUDITED_ROUNDINGS 8.0
/* And by this much in any dtype, since fast forms of exp, erf and the like are no fault. Chosen. */
#define FD_LEAST_AUDITED_ERROR 1e-4
/* PyTorch's own ops get one rounding more for each term of their longest sum, until those make this
 * error. On the CPU a channels-last bias gradient of 70,000 terms is off by 280 roundings. */
#define FD_LARGEST_SUM_DRIFT 0.02
/* An element may be off by float16's smallest number or, in other dtypes, by one whose square
 * underflows in float32. */
#define FD_SMALLEST_FLOAT16 0x1p-24
#define FD_SMALLEST_SQUARED 0x1p-63
/* A kernel may overflow on an input whose cube does in float32. Such inputs are masks, or unwritten
 * memory on which a pipeline infers its shapes. */
#define FD_LARGEST_AUDITED_INPUT 0x1p42

/* A result is a one-off only if this many runs have no other. Chosen. */
#define FD_FEWEST_RUNS_OF_ONE_OFF 11
/* Hardware spoils a few elements or a tile, where another kernel or other state changes most. These
 * are the most of a result that counts as local: for one large error, and for all else. Chosen. */
#define FD_LARGEST_GLITCH 0.25
#define FD_LARGEST_BIT_FLIP 0.002

/* A backward may be this far from the derivative. Chosen: approximate forms are no fault. */
#define FD_LEAST_DERIVATIVE_ERROR 2e-3
/* And so many times the finite differences' own doubt: their spread and their kinks. Chosen. */
#define FD_DERIVATIVE_DOUBTS 4.0
/* A forward has steps if its slope changes by this share with the width of the difference. A
 * quantizer's changes by all of it. Chosen. */
#define FD_LEAST_ROUGHNESS 0.5

/* A weight is stuck if rounding drops this share of its updates' magnitude. That is a finding if
 * the stuck weights hold the second share of all elements: in bfloat16 the weights of norms alone
 * are stuck in jobs that train well. Both chosen: the majority. */
#define FD_LEAST_LOST_UPDATE 0.5
#define FD_LEAST_STUCK_SHARE 0.5
/* So many evenly spaced integers are taken for positions, and not for amounts. Chosen. */
#define FD_FEWEST_POSITIONS 8
/* A gradient underflows if this share of its magnitude becomes 0, in so many elements. Chosen: a
 * softmax's tail has many such elements, and next to none of the magnitude. */
#define FD_LEAST_UNDERFLOW_SHARE 0.25
#define FD_FEWEST_UNDERFLOWS 32

/* Comparing by token. */

/* The worst token of a layer counts as at least this many times their root mean square: four lanes
 * overestimate one error in 50,000 by a factor of 2.6. */
#define FD_TOKEN_SPREAD 3.0

/* The mean error of fewer tokens is too erratic to test. More than the second number do not make a
 * mean gain surer, since tokens that share a text share their rounding. Both chosen. */
#define FD_FEWEST_TOKENS_OF_MEAN 8
#define FD_MOST_INDEPENDENT_TOKENS 64.0
/* The typical norm of a layer's rows is taken from at most so many. Chosen. */
#define FD_TOKENS_OF_TYPICAL_NORM 256

/* Rounding of relative size e may send this many times e of the tokens to other experts. Chosen:
 * with a hundred experts, the two at the cut are about a fiftieth of their spread apart. */
#define FD_FLIPS_FOR_AN_ERROR 50.0

/* Early layers that agree say nothing of the rest. So two passes are judged only if a layer that is
 * compared lies at least this far through the outputs. Chosen: the second half. */
#define FD_LEAST_COMPARED_DEPTH 0.5

/* Fewer equal tokens in the middle of a text may be chance. Chosen. */
#define FD_FEWEST_MATCHED_TOKENS 4

/* A model has at most so many outputs that depend on positions alone. Chosen: the cosine and the
 * sine of a local and a global rotary embedding. */
#define FD_MOST_POSITIONAL_OUTPUTS 4

/* A scalar this large fills a mask, and any such does the same. Chosen. */
#define FD_LEAST_MASK_VALUE 1e4

/* A temperature may have been rounded to bfloat16. */
#define FD_SAME_TEMPERATURE 0.004

/* A sampler that never takes new weights is reported once it is so many steps behind. A lag of one
 * step is the usual one of asynchronous RL. */
#define FD_SUSPICIOUS_LAG 2

/* A weight with this many times the elements of a bias or an adapter is neither. Chosen. */
#define FD_MUCH_LARGER_WEIGHT 8

/* A float32 summary can hide a difference in a last bit, which then seems to begin at a later
 * layer. A source of rounding there must show in this share of the tokens. Chosen. */
#define FD_LEAST_SHARE_OF_A_SOURCE 0.25

/* A fused loss computes at least so many logits at once; a classifier has fewer. Chosen. */
#define FD_NARROWEST_TILE 1024

/* No tokenizer is larger. It bounds the work on a damaged trace. */
#define FD_LARGEST_VOCABULARY (1U << 22)

/* Evidence from elsewhere. */

/* One run of a timeline counts as cut short if the other has at least this many more unpaired ops
 * at its end. Chosen: more than a few calls that log or save, and less than a training step. */
#define FD_CUT_SHORT_OPS 32

/* Blind signatures are named as a reason why a timeline is inconclusive if they are more than this
 * share, and else only warned of. Chosen: the majority. */
#define FD_MOST_BLIND_SHARE 0.5

/* The walk of `diff` and `replicas`. */

/* A tensor that is only rounding noise, such as the gradient of a key's bias, differs by 100%. So
 * state is measured against at least this share of the typical size of its kind. Chosen. */
#define FD_NOISE_FLOOR 1e-2

/* An op is blamed for magnifying an error only if it does so this many times, and this many times
 * more than it ever did, in at least so many earlier calls. On few elements the error is too
 * erratic to tell. All chosen, to lie well above what smooth ops do to rounding. */
#define FD_LEAST_MAGNIFICATION 300.0
#define FD_LEAST_MAGNIFICATION_RISE 50.0
#define FD_FEWEST_CALLS_BEFORE_JUMP 2
#define FD_FEWEST_ELEMENTS_OF_JUMP 16

/* A number that went into Python explains one that came out if their relative errors are within
 * this factor. A square doubles a small relative error, and a root halves it. */
#define FD_PYTHON_ERROR_FACTOR 2.5
/* Errors of the size of float32 rounding scatter more, and get a wider factor. Both chosen. */
#define FD_PYTHON_ROUNDING_ERROR 1e-5
#define FD_PYTHON_ROUNDING_FACTOR 30.0
/* A larger tensor is not taken to have been built from one number. Chosen. */
#define FD_MOST_ELEMENTS_FROM_A_NUMBER 64
/* A tensor that is used as an index is read at most so many ops before its use. Chosen. */
#define FD_MOST_OPS_SINCE_INDEX_READ 16

/* People write settings with few digits, and what is computed from tensors has many. Chosen. */
#define FD_MOST_DIGITS_OF_A_SETTING 5

static inline bool fd_has_few_digits(double number) {
    char text[32];
    snprintf(text, sizeof text, "%.*g", FD_MOST_DIGITS_OF_A_SETTING, number);
    return strtod(text, NULL) == number;
}

static inline bool fd_float_has_few_digits(float number) {
    char text[32];
    snprintf(text, sizeof text, "%.*g", FD_MOST_DIGITS_OF_A_SETTING, (double)number);
    return strtof(text, NULL) == number;
}

/* A whole number may be a count. */
static inline bool fd_looks_like_settings(double a, double b) {
    return fd_has_few_digits(a) && fd_has_few_digits(b) && a != floor(a);
}

/* A time that a job logs is packed, reduced and averaged in fewer reads than this. Chosen. */
#define FD_MOST_OPS_ON_A_CLOCK_READING 32

/* Noise of relative size e changes a norm by about e * e / 2, and a permutation leaves it alone.
 * Values look permuted if the norm changes by less than this share of e * e, or FD_ERROR_FLOOR.
 * Below the least error, noise too would stay under that floor. Both chosen. */
#define FD_PERMUTATION_NORM_SHARE 1e-2
#define FD_LEAST_PERMUTATION_ERROR 1e-3

/* Two candidates are one origin if they have the same pair of sizes. Integers up to this one are
 * mostly dimensions and modes, which unrelated ops have in common. Chosen. */
#define FD_LARGEST_COMMON_INTEGER 2

/* Workers prefetch, so a loader's draw may come so many steps before its batch. Chosen. */
#define FD_MOST_PREFETCHED_STEPS 4

/* A concatenation may be padding if an exchange follows within so many writes. Chosen. */
#define FD_MOST_HOPS_FROM_PADDING 4

/* Spikes. bench/spikes.py set those that are not said to be chosen. */

/* A series' level is the median of so many steps, and its noise is taken from so many, but for the
 * latest, over which a spike may build up. Nothing is judged on fewer than the last. Chosen. */
#define FD_SPIKE_LEVEL_STEPS 16
#define FD_SPIKE_NOISE_STEPS 256
#define FD_SPIKE_RISE_STEPS 8
#define FD_SPIKE_FEWEST_STEPS 24

/* A spike rises so many times as far as the noise: in logarithms, the same with under half of the
 * noise's steps, or in differences. Healthy jobs reached 2.3 and 3.4 in the first two. */
#define FD_SPIKE_EXCESS 3.0
#define FD_EARLY_SPIKE_EXCESS 4.0
#define FD_SPIKE_EXCESS_BY_DIFFERENCE 10.0

/* A series that only falls has no noise. It is given this much, as the logarithm of a ratio. */
#define FD_SPIKE_LEAST_NOISE 0.02F

/* However smooth a series is, a spike is so many times its level. Chosen. */
#define FD_LEAST_LOSS_SPIKE 1.25
#define FD_LEAST_GRADIENT_SPIKE 4.0

/* It also rises by this share of the highest level so far, since a loss that has converged jumps by
 * large factors that do not matter. */
#define FD_SPIKE_LEAST_SHARE 0.02

/* A larger loss may have been multiplied by a loss scale. Chosen. */
#define FD_LEAST_SCALED_LOSS 32.0

/* A tensor's history is of so many steps, and needs at least the second number. Chosen. */
#define FD_HISTORY_STEPS 32
#define FD_FEWEST_HISTORY_STEPS 6

/* A tensor leaves its history if it is so many times as far from its usual size as it has been, in
 * logarithms, and off by at least this factor, which is more than a loss scale grows by. */
#define FD_DEPARTURE_EXCESS 3.0
#define FD_LEAST_DEPARTURE 2.5

/* A batch needs less, though the confidence is then lower. Batches vary more than what is computed
 * from them, so the first layer would otherwise be blamed for a large one. */
#define FD_BATCH_DEPARTURE_EXCESS 1.5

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

#endif
