//! An application's calls, carried out in this process on a folder of the test's own.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nanos_calls::{Address, Error, Interest, MAX_DATA, MAX_DESCRIPTORS, Machine, Mode, Result};
use nanos_calls::{Seek, System, Tainted, Wait};
use private_protocol::{Bundle, call};
use xoar_host::Descriptors;

#[derive(Default)]
struct Direct(Descriptors);

impl Machine for Direct {
    fn attach(&mut self, _: Duration) -> Result<u64> {
        Ok(1)
    }

    fn session(&self) -> Option<u64> {
        Some(1)
    }

    fn exchange<'a>(
        &mut self,
        call: &[u8],
        to: &'a mut [u8],
        _: Wait,
    ) -> Result<Tainted<&'a [u8]>> {
        assert!(call.len() <= call::MAX_MESSAGE);
        let (call, data) = call::decode(Tainted::new(call)).unwrap().check(|_| true).unwrap();
        let (mut read, mut message) = Default::default();
        call::encode(&self.0.serve(&call, data, &mut read, &[]).unwrap(), &read, &mut message);
        to[..message.len()].copy_from_slice(&message);
        Ok(Tainted::new(&to[..message.len()]))
    }

    fn hang_up(&mut self) {
        panic!("an honest answer was refused");
    }

    fn await_input(&mut self, _: Option<Duration>) -> bool {
        false
    }

    fn read_console(&mut self, _: &mut [u8]) -> usize {
        0
    }

    fn write_console(&mut self, _: &[u8]) {}
}

fn system(routes: &[&str]) -> System<'static, Direct> {
    let routes = routes.iter().map(|route| route.parse().unwrap()).collect();
    System::new(
        Bundle { guest: 1, routes, files: vec![("/keys/host", b"secret")] },
        Direct::default(),
    )
}

#[test]
fn files_are_made_read_moved_and_removed_in_the_guest() {
    let (folder, system) = (tempfile::tempdir().unwrap(), &mut system(&[]));
    let [inner, old, new] =
        ["a", "a/old", "a/new"].map(|it| format!("{}/{it}", folder.path().display()));
    system.mkdir(&inner).unwrap();
    let file = system.open(&old, Mode::Update).unwrap();
    assert_eq!(system.write(file, &[b'x'; MAX_DATA + 1]), Ok(MAX_DATA));
    assert!(system.seek(file, Seek::End(-2)).unwrap().is(MAX_DATA as u64 - 2));
    assert!(system.read(file, &mut [0; 9]).unwrap().is(b"xx"));
    assert!(
        system.fstat(file).unwrap().map(|it| (it.size, it.mode)).is((MAX_DATA as u64, 0o100_600))
    );
    system.sync(file).and_then(|()| system.close(file)).unwrap();
    assert_eq!(system.close(file), Err(Error::BadDescriptor));

    system.rename(&old, &new).unwrap();
    assert_eq!(system.stat(&old).err(), Some(Error::Guest(2)));
    let file = system.open(&new, Mode::Append).unwrap();
    system.write(file, b"y").unwrap();
    assert_eq!(std::fs::read(&new).unwrap().len(), MAX_DATA + 1);
    system.unlink(&new).and_then(|()| system.unlink(&inner)).unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn sockets_never_block_and_take_the_place_of_dead_ones_only() {
    let (folder, system) = (tempfile::tempdir().unwrap(), &mut system(&[]));
    let path = &format!("{}/socket", folder.path().display());
    let dead = system.listen(Address::Unix(path)).unwrap();
    assert_eq!(system.listen(Address::Unix(path)), Err(Error::Guest(98)));
    system.close(dead).unwrap();
    let listener = system.listen(Address::Unix(path)).unwrap();
    assert_eq!(system.accept(listener), Err(Error::WouldBlock));
    assert_eq!(system.poll(&[(listener, Interest::Read)], Some(Duration::ZERO)), Ok(vec![]));

    let mut peer = UnixStream::connect(path).unwrap();
    let client = system.accept(listener).unwrap();
    assert_eq!(system.read(client, &mut [0; 9]).err(), Some(Error::WouldBlock));
    peer.write_all(b"ask").unwrap();
    let both = [listener, client].map(|fd| (fd, Interest::Read));
    assert_eq!(system.poll(&both, None), Ok(vec![client]));
    assert!(system.read(client, &mut [0; 9]).unwrap().is(b"ask"));
    system.write(client, b"reply").and_then(|_| system.shutdown(client)).unwrap();
    let mut reply = String::new();
    peer.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "reply");
}

#[test]
fn the_private_side_is_read_only_and_has_no_network() {
    let system = &mut system(&["disk:/keys/*=private", "network:*=private"]);
    let file = system.open("/a/../keys/host", Mode::Read).unwrap();
    assert!(
        system.seek(file, Seek::Start(3)).is_ok()
            && system.read(file, &mut [0; 9]).unwrap().is(b"ret")
    );
    assert!(
        system.seek(file, Seek::Start(u64::MAX)).is_ok()
            && system.read(file, &mut [0; 9]).unwrap().is_empty()
    );
    assert!(system.stat("/keys").unwrap().map(|it| it.mode).is(0o040_500));
    assert_eq!(system.write(file, b"x"), Err(Error::ReadOnly));
    assert_eq!(system.rename("/keys/host", "/none/host"), Err(Error::ReadOnly));
    assert_eq!(system.connect(Address::Unix("/none/socket")), Err(Error::NoNetwork));
    (1..MAX_DESCRIPTORS).for_each(|_| _ = system.open("/keys/host", Mode::Read).unwrap());
    assert_eq!(system.open("/keys/host", Mode::Read), Err(Error::TooManyOpen));
}
