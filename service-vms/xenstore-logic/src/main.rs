//! The XenStore-Logic service VM: serves one request, and is rolled back.
//! Trusts XenStore-State, and nothing in the request.
#![cfg_attr(nanos, no_std, no_main)]

use core::convert::Infallible;
use xenstore_logic_vm::Error;

nanos::entry!(run);

fn run(_: nanos::Boot) -> Result<Infallible, Error> {
    xenstore_logic_vm::run(|job, _| xenstore_mailbox::encode(&xenstore_logic::serve(job)))
}
