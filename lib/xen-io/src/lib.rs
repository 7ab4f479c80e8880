//! The layouts of Xen's `io/` headers that both a frontend and a backend here use. It only names
//! them: each end checks what it reads.
#![no_std]

pub mod netif;
pub mod ring;
