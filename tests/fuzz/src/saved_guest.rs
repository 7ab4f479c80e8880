//! What an incoming Mover reads: an age file, and the stream of `xl save` inside it.

use age_stream::{Decryptor, Encryptor, Identity};
use xen_abi::{PAGE_SIZE, sys};
use xl_stream::{FRAME_KIND, HOLE, Item, Parser, write};

const KEY: Identity = Identity([7; 32]);
const CONTENT: &[u8] = b"a guest";

/// No change to a file gives other content.
pub fn encrypted(input: &[u8]) {
    let (mut decryptor, mut plain) = (Decryptor::new(KEY), Vec::new());
    if decryptor.write(input, &mut plain).and_then(|()| decryptor.finish(&mut plain)).is_ok() {
        assert_eq!(plain, CONTENT);
    }
}

pub fn encrypted_seeds() -> Vec<Vec<u8>> {
    let recipients = [Identity([8; 32]).recipient(), KEY.recipient()];
    let mut encryptor = Encryptor::new(&recipients, &[1; 32]).unwrap();
    encryptor.write(CONTENT);
    encryptor.finish();
    vec![encryptor.take(usize::MAX).into()]
}

/// Each frame that is to be written has its page.
pub fn records(mut input: &[u8]) {
    let mut parser = Parser::default();
    while let Ok(Some((item, length))) = parser.next(input) {
        if let Item::Pages { frames, pages } = item {
            let written = frames.iter().filter(|frame| *frame & FRAME_KIND == 0);
            assert_eq!(written.count() * PAGE_SIZE, pages.len());
        }
        input = &input[length..];
    }
}

pub fn record_seeds() -> Vec<Vec<u8>> {
    let mut stream = Vec::new();
    let out = &mut |bytes: &[u8]| stream.extend(bytes);
    write::config(b"name = 'a'", out);
    write::start((4, 20), out);
    write::record(sys::XOAR_RECORD_cpuid, &[0; 24], out);
    write::end_of_static_data(out);
    write::pages(&[1, 2 | HOLE], &[1; PAGE_SIZE], out);
    write::record(sys::XOAR_RECORD_context, &[0; 8], out);
    write::end(out);
    vec![stream]
}
