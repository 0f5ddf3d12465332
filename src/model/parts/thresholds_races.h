/* Races have no thresholds: two accesses conflict or they do not. */
