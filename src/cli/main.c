#include <stdio.h>

#include "firstdiff/firstdiff.h"

int main(void) { return puts("firstdiff " FD_VERSION) < 0; }
