/* The whole C API: fingerprint tensors, record runs, and compare them. */
#ifndef FIRSTDIFF_FIRSTDIFF_H
#define FIRSTDIFF_FIRSTDIFF_H

/* CMake and the Python package both read the version from this line. */
#define FD_VERSION "0.1.0"

#include "firstdiff/catalogue.h"
#include "firstdiff/diff.h"
#include "firstdiff/error.h"
#include "firstdiff/explain.h"
#include "firstdiff/fingerprint.h"
#include "firstdiff/outputs.h"
#include "firstdiff/record.h"
#include "firstdiff/replicas.h"

#endif
