//! The places that `Pool::locate` gives to threads that go to the disk by themselves.

use volumes::{BLOCK, Extent, Io, Medium, Pool};

use crate::disk::Disk;
use crate::{Alice, alice, create, pattern, snapshot};

#[test]
fn only_a_request_that_changes_no_record_is_located() {
    let mut disk = Disk { sector: 4096, ..Disk::blank(64) };
    let mut pool = Pool::format(disk.clone(), true).unwrap();
    pool.ask(&create("a", 4 * BLOCK)).unwrap();
    let (volume, data) = (pool.key("a"), &mut pattern(BLOCK as usize));
    pool.serve_all(alice(), &mut [Io { volume, write: true, offset: BLOCK, data }]).unwrap();

    let found = pool.locate(volume, false, 0..BLOCK + 4096).unwrap();
    let [Extent { place: None, .. }, Extent { place: Some((0, offset)), length: 4096 }] = found[..]
    else {
        panic!("{found:?}")
    };
    let mut content = [0; 4096];
    disk.read_at(offset, &mut content).unwrap();
    assert!(content[..] == pattern(4096));

    let own = BLOCK..BLOCK + 4096;
    assert_eq!(pool.locate(volume, true, own.clone()).unwrap(), found[1..]);
    assert_eq!(pool.locate(volume, true, 0..BLOCK + 4096), None, "an unmapped block");
    assert_eq!(pool.locate(volume, true, BLOCK..BLOCK + 512), None, "a part of a sector");
    assert_eq!(pool.locate(volume, false, 4 * BLOCK..5 * BLOCK), None, "outside the volume");
    pool.ask(&snapshot("a", "b")).unwrap();
    assert_eq!(pool.locate(volume, true, own.clone()), None, "a shared block");
    assert_eq!(pool.locate(volume, false, own.clone()).unwrap(), found[1..]);
    pool.delete(alice(), "a").unwrap();
    let kept = pool.key("b");
    assert_eq!(pool.locate(kept, true, own), None, "a read-only volume");
}
