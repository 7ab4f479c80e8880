//! Stored guests: configs as their users wrote them, which are read again at each start.

pub mod configs;
pub mod definition;
pub mod spares;
pub mod starter;
