//! What a Toolstack sends the Builder, and what it gets back.

use builder_protocol::{Answer, Content, Guest, Kind, Request};
use tainted::Tainted;

/// What is accepted is exactly what the encoder writes.
pub fn decode(input: &[u8]) {
    if let Ok(request) = Request::decode(Tainted::new(input)) {
        assert!(input.starts_with(request.encode(&mut [0; _]).unwrap()));
    }
    if let Some(answer) = Answer::decode(&crate::input::split(input).0) {
        assert_eq!(Answer::decode(&answer.encode()), Some(answer));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let guest = Guest {
        name: "web",
        memory_mib: 256,
        vcpus: 2,
        kind: Kind::Pvh,
        headroom: Default::default(),
        traits: Default::default(),
    };
    let content = Content { kernel_size: 1 << 20, module_size: 5, command_line: "quiet" };
    let requests = [Request::Create(guest, content), Request::Refill(5, content), Request::Data];
    requests.map(|request| request.encode(&mut [0; _]).unwrap().to_vec()).into()
}
