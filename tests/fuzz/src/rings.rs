//! A backend that takes up a ring after a rollback, with any bytes in the ring's page.

use std::cell::Cell;

use backend::{Memory, Ring, Start};
use blkback::blkif::{Access, Command, MAX_SEGMENTS, Reply, Request, Segment, Segments, Status};
use netback::netif::{EXTRA_INFO, MAX_SLOTS, MORE_DATA, Packet, TxRequest, TxRing};
use tainted::Tainted;
use xen_abi::PAGE_SIZE;
use xen_io::ring::{REQ_PROD, RSP_PROD};
use zerocopy::{FromBytes, IntoBytes};

const HEADER_BYTES: usize = 64;

struct Page([Cell<u32>; PAGE_SIZE / 4]);

impl Page {
    fn holding(input: &[u8]) -> Self {
        let bytes: [u8; PAGE_SIZE] = crate::input::split(input).0;
        Self(std::array::from_fn(|word| u32::from_ne_bytes(bytes.as_chunks().0[word]).into()))
    }

    fn unanswered(&self) -> u32 {
        self.0[REQ_PROD].get().wrapping_sub(self.0[RSP_PROD].get())
    }
}

impl Memory for &Page {
    fn words(&self) -> usize {
        self.0.len()
    }

    fn load(&self, word: usize) -> u32 {
        self.0[word].get()
    }

    fn store(&self, word: usize, value: u32) {
        self.0[word].set(value);
    }
}

/// A ring's page with `count` requests that wait.
fn page(count: u32, requests: &[u8]) -> Vec<u8> {
    let mut header = [0; HEADER_BYTES];
    header[..4].copy_from_slice(&count.to_ne_bytes());
    [&header, requests].concat()
}

/// Whatever follows the header also serves as each indirect request's list of segments.
pub fn block(input: &[u8]) {
    let (page, options) = (Page::holding(input), input.last().copied().unwrap_or(0));
    let writable = options & 2 == 0;
    let access = Access { bytes: 1 << 20, writable, discard: writable };
    let Ok(mut ring) = Ring::<Request, Reply, _>::attach(&page, Start::Live) else { return };
    let Ok(waiting) = ring.waiting() else { return };
    assert!(waiting <= ring.slots());
    for _ in 0..waiting {
        let request = ring.peek(0);
        if let Ok(command) = request.validate(|request| Command::parse(request, &access)) {
            assert!(command.count <= MAX_SEGMENTS && (writable || !command.write));
            assert!(command.discard.as_ref().is_none_or(|it| writable && it.end <= access.bytes));
            check_transfer(&command, &access, input.get(HEADER_BYTES..).unwrap_or_default());
        }
        ring.consume(1);
        ring.publish(&[Reply::to(request, Status::Okay)]);
    }
    assert_eq!(page.unanswered(), 0);
}

fn check_transfer(command: &Command, access: &Access, list: &[u8]) {
    let segments = match &command.segments {
        Segments::Direct(segments) => segments.clone(),
        Segments::Indirect(_) => {
            let list: [u8; MAX_SEGMENTS * size_of::<Segment>()] = crate::input::split(list).0;
            let segments = <[Segment; MAX_SEGMENTS]>::read_from_bytes(&list).unwrap();
            Tainted::new(segments[..command.count].to_vec())
        }
    };
    let Some(transfer) = command.place(segments, access) else { return };
    let end = transfer.offset + transfer.bytes as u64;
    assert!(end <= access.bytes);
    assert!((transfer.offset | end).is_multiple_of(512));
    assert_eq!(transfer.segments.len(), command.count);
    assert!(transfer.segments.iter().all(|it| usize::from(it.offset()) + it.bytes() <= PAGE_SIZE));
}

pub fn block_seeds() -> Vec<Vec<u8>> {
    let request = |start: [u8; 3], sector: u8| {
        let mut bytes = [0; size_of::<Request>()];
        bytes[..3].copy_from_slice(&start);
        (bytes[16], bytes[29], bytes[37]) = (sector, 7, 7);
        bytes
    };
    let (read, write, flush, indirect) = ([0, 2, 0], [1, 1, 0], [3, 0, 0], [6, 1, 2]);
    vec![page(4, [read, write, flush, indirect].map(|start| request(start, 8)).as_flattened())]
}

pub fn net(input: &[u8]) {
    let page = Page::holding(input);
    let Ok(mut ring) = TxRing::attach(&page, Start::Live) else { return };
    loop {
        let packet = match Packet::peek(&ring) {
            Ok(Some(packet)) => packet,
            Ok(None) => return assert_eq!(page.unanswered(), 0),
            Err(_) => return,
        };
        let slots = packet.replies.len();
        assert!((1..=MAX_SLOTS.min(ring.waiting().unwrap())).contains(&slots));
        assert!(slots <= ring.max_batch(), "a packet's replies appear at once");
        let bytes: usize = packet.fragments.iter().map(|it| usize::from(it.size)).sum();
        assert!(packet.fragments.is_empty() || bytes == packet.size);
        ring.consume(slots);
        ring.publish(&packet.replies);
    }
}

pub fn net_seeds() -> Vec<Vec<u8>> {
    let slot = |grant, flags, size| TxRequest { grant, offset: 0, flags, id: 1, size };
    let segmentation = slot(0x05a8_0001, 0, 0);
    let slots =
        [slot(8, 0, 60), slot(9, MORE_DATA | EXTRA_INFO, 5000), segmentation, slot(10, 0, 4000)];
    vec![page(4, slots.as_bytes())]
}
