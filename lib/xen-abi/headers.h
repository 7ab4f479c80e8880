/* The Xen headers that scripts/generate-abi.sh reads; allowlist says what it keeps of them. */
#define __XEN_TOOLS__
#include <stdint.h>

#include "xen.h"
#include "domctl.h"
#include "sysctl.h"
#include "event_channel.h"
#include "grant_table.h"
#include "memory.h"
#include "sched.h"
#include "vcpu.h"
#include "version.h"
#include "xoar.h"
#include "hvm/dm_op.h"
#include "hvm/hvm_op.h"
#include "hvm/ioreq.h"
#include "hvm/params.h"
#include "arch-x86/hvm/start_info.h"
#include "xsm/flask_op.h"

/* bindgen skips macros that hold a function-like macro, but not constants. */
static const domid_t XEN_DOMID_FIRST_RESERVED = DOMID_FIRST_RESERVED;
static const domid_t XEN_DOMID_SELF = DOMID_SELF;
static const domid_t XEN_DOMID_INVALID = DOMID_INVALID;

#include "errno.h"
