//! Ends a wait whose answer can no longer come.
//!
//! A change has no deadline, as it may rightly take long. But a Toolstack that restarts forgets
//! its connections without closing them. So a connection that stays silent asks a check, again and
//! again, whether to go on waiting.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ureq::Error;
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

const INTERVAL: Duration = Duration::from_secs(15);

/// The check. Its error ends the wait.
#[derive(Clone)]
pub struct Watch(pub Arc<dyn Fn() -> io::Result<()> + Send + Sync>);

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watch")
    }
}

impl<T: Transport> Connector<T> for Watch {
    type Out = Watched<T>;

    fn connect(
        &self,
        _: &ConnectionDetails,
        inner: Option<T>,
    ) -> Result<Option<Watched<T>>, Error> {
        Ok(inner.map(|inner| Watched { inner, watch: self.clone() }))
    }
}

#[derive(Debug)]
pub struct Watched<T> {
    inner: T,
    watch: Watch,
}

impl<T: Transport> Transport for Watched<T> {
    fn await_input(&mut self, mut timeout: NextTimeout) -> Result<bool, Error> {
        if !timeout.after.is_not_happening() {
            return self.inner.await_input(timeout);
        }
        timeout.after = INTERVAL.into();
        loop {
            match self.inner.await_input(timeout) {
                Err(Error::Timeout(_)) => (self.watch.0)()?,
                outcome => return outcome,
            }
        }
    }

    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.inner.transmit_output(amount, timeout)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}
