//! What the `/init` of every Linux service VM is built on: start-up, Xen's interfaces as Linux
//! offers them to a program, the recovery box and the snapshot.
//!
//! It trusts Xen, its kernel and its initrd. Whatever comes from another domain or from the
//! recovery box is handed out as [`tainted::Tainted`].

mod copy;
mod device;
mod discard;
mod emulated;
mod events;
mod hypercall;
mod init;
mod ioreq;
mod memory;
mod modules;
pub mod network;
mod packet;
mod pipe;
mod purgeable;
mod record;
mod restart;
mod shared;
mod slim;
pub mod vcpus;

pub use copy::{CopyBatch, CopyBuffer, Grant};
pub use discard::discard;
pub use emulated::EmulatedGuest;
pub use events::{Bell, EventChannel, Poller, wait};
pub use hypercall::Privcmd;
pub use init::{crash, run, start, write_log};
pub use ioreq::{IoServer, MemoryDevice};
pub use packet::PacketSocket;
pub use pipe::write_to_pipe;
pub use purgeable::Purgeable;
pub use record::{Loaded, Record};
pub use restart::{next_rollback, recovery_box, snapshot};
pub use shared::SharedPages;

pub use xen_abi::PAGE_SIZE;
