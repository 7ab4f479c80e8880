//! A vif's queues as a device for smoltcp, which checks each frame as it parses it.

use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::time::Instant;

use crate::queues::{MAX_FRAME, Queues};

pub struct Received([u8; MAX_FRAME], usize);

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0[..self.1])
    }
}

impl phy::TxToken for &mut Queues {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, size: usize, fill: F) -> R {
        let mut frame = alloc::vec![0; size];
        let result = fill(&mut frame);
        self.send(&frame);
        result
    }
}

impl phy::Device for Queues {
    type RxToken<'a> = Received;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, _: Instant) -> Option<(Received, &mut Self)> {
        let mut frame = [0; MAX_FRAME];
        let size = self.receive(&mut frame)?.len();
        Some((Received(frame, size), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = MAX_FRAME;
        capabilities
    }
}
