//! The guest's end of a private application's calls. It carries them out with the rights of its own
//! process, and so lets the application do whatever its user may. It checks only their form.

mod calls;
mod link;
mod sockets;

pub use calls::{Descriptors, Interrupted};
pub use link::{Application, Link};
