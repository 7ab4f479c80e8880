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
#include "hvm/hvm_op.h"
#include "hvm/params.h"
#include "arch-x86/hvm/start_info.h"
#include "xsm/flask_op.h"
