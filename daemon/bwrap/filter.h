/* The seccomp filter of a bubblewrap box. */
#pragma once

#include "proto/error.h"

/* The BPF program, made once and kept. With writes_to_host it is for a box that has a writable mount.
 * For the loop thread. */
const Buf *filter_program(bool writes_to_host, Error **error);
