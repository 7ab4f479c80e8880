//! What real servers do to a host, as far as QEMU can show it.

mod amd;
mod awkward;
mod first_boot;
mod screen;
mod server;
