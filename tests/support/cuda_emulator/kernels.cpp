// The backend's own source, on the emulated hardware.
#include "hardware.h"

#include "backward.cu"
#include "forward.cu"
#include "plan.cu"
