//! What the calls need of the VM around them. Tests on the host put their own in its place.

use core::time::Duration;

use tainted::Tainted;

use crate::Result;

#[derive(Clone, Copy, Debug)]
pub struct Wait {
    /// With `None`, only a new `xoar-host` ends the wait for a silent one.
    pub limit: Option<Duration>,
    /// Input on the console cancels the call, which then has this long to be answered.
    pub after_input: Option<Duration>,
}

pub trait Machine {
    /// Returns the number of the session with `xoar-host`, and waits up to `patience` for one.
    /// No number comes twice.
    fn attach(&mut self, patience: Duration) -> Result<u64>;

    /// Returns the number of the present session, if there is one.
    fn session(&self) -> Option<u64>;

    /// Sends a call in the present session, and copies its answer into `answer`.
    fn exchange<'a>(
        &mut self,
        call: &[u8],
        answer: &'a mut [u8],
        wait: Wait,
    ) -> Result<Tainted<&'a [u8]>>;

    /// Ends the present session.
    fn hang_up(&mut self);

    /// Waits up to `limit` for input on the console, and says whether there is some.
    fn await_input(&mut self, limit: Option<Duration>) -> bool;

    fn read_console(&mut self, to: &mut [u8]) -> usize;

    fn write_console(&mut self, bytes: &[u8]);
}
