// Debian has this header elsewhere, and linux/kfd_ioctl.h needs only the integer types from it.
#include <linux/types.h>
