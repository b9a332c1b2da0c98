/* The seccomp filter of a bubblewrap box. */
#pragma once

#include "proto/error.h"

/* The BPF program, made once and kept. With writes_to_host it is for a box whose files become root's on the
 * host. For the loop thread. */
const Buf *filter_program(bool writes_as_root, Error **error);
