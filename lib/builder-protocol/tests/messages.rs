//! Messages arrive as they were sent, and no bytes upset their readers.

use builder_protocol::{
    Answer, Content, Error, Guest, Kind, Part, REQUEST_SIZE, Request, Traits, WINDOW_SIZE,
};
use proptest::prelude::*;
use tainted::Tainted;

fn create<'a>(name: &'a str, command_line: &'a str) -> Request<'a> {
    let headroom = builder_protocol::Headroom { memory_mib: 70, vcpus: 2 };
    let traits = Traits { uuid: [7; 16], viridian: 5, time_offset: -3600 };
    let guest = Guest { name, memory_mib: 5000, vcpus: 3, kind: Kind::Pv, headroom, traits };
    Request::Create(guest, Content { kernel_size: 1 << 33, module_size: 9, command_line })
}

#[test]
fn the_longest_requests_arrive_whole() {
    let (name, command_line) = ("n".repeat(63), "c".repeat(2047));
    let refill = Request::Refill(5, Content { kernel_size: 1, module_size: 0, command_line: "" });
    for request in [create(&name, &command_line), create("café", ""), refill, Request::Data] {
        let mut bytes = [0; REQUEST_SIZE];
        assert_eq!(Request::decode(Tainted::new(request.encode(&mut bytes).unwrap())), Ok(request));
    }
}

#[test]
fn both_sides_refuse_bad_text() {
    for name in ["", &"n".repeat(64), "a\x1b[2J"] {
        assert_eq!(create(name, "").encode(&mut [0; _]), Err(Error::Name));
    }
    assert_eq!(create("a", &"c".repeat(2048)).encode(&mut [0; _]), Err(Error::CommandLine));
    let mut bytes = create("a", "").encode(&mut [0; _]).unwrap().to_vec();
    bytes[8] = b'\n';
    assert_eq!(Request::decode(Tainted::new(&bytes)), Err(Error::Name));
}

#[test]
fn answers_keep_their_details() {
    let need = |size| Answer::Need { part: Part::Module, offset: 1 << 40, size };
    let errors = (1..).map_while(|code| Error::decode(code, 17)).map(Answer::Refused);
    for answer in errors.chain([need(WINDOW_SIZE), Answer::Built(300)]) {
        assert_eq!(Answer::decode(&answer.encode()), Some(answer));
    }
    assert_eq!(Answer::decode(&need(WINDOW_SIZE + 1).encode()), None);
}

proptest! {
    #[test]
    fn whatever_is_accepted_can_be_sent(damage in prop::collection::vec((0..80_usize, any::<u8>()), 1..4)) {
        let mut bytes = [0; REQUEST_SIZE];
        create("guest", "quiet").encode(&mut bytes).unwrap();
        damage.into_iter().for_each(|(offset, byte)| bytes[offset] = byte);
        if let Ok(request) = Request::decode(Tainted::new(&bytes)) {
            prop_assert!(bytes.starts_with(request.encode(&mut [0; _]).unwrap()));
        }
    }
}
