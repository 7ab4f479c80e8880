//! Tells whose a disk is from the bytes at its ends, when its table does not say.
//! Trusts nothing in them.

/// Where the start of a disk shows each kind of content. `blkid` looks at the same places.
const SIGNATURES: [(&str, usize, &[u8]); 11] = [
    ("an ext filesystem", 1080, b"\x53\xef"),
    ("an XFS filesystem", 0, b"XFSB"),
    ("a Btrfs filesystem", 65600, b"_BHRfS_M"),
    ("an F2FS filesystem", 1024, b"\x10\x20\xf5\xf2"),
    ("an ISO image", 32769, b"CD001"),
    ("an LVM volume", 512, b"LABELONE"),
    ("a LUKS volume", 0, b"LUKS\xba\xbe"),
    ("swap space", 4086, b"SWAPSPACE2"),
    ("a RAID member", 0, b"\xfc\x4e\x2b\xa9"),
    ("a RAID member", 4096, b"\xfc\x4e\x2b\xa9"),
    ("a Ceph OSD", 0, b"bluestore block device"),
];
/// Where an MBR's partitions start. What comes before them belongs to a boot loader.
pub const MBR_PARTITIONS: usize = 446;
const PROTECTIVE: u8 = 0xee;

/// What another program has made on a disk that starts with `start`. Noise and zeros are nobody's.
pub fn other_content(start: &[u8]) -> Option<&'static str> {
    let has = |at: usize, mark: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(mark));
    let protects = (0..4).any(|slot| has(MBR_PARTITIONS + 16 * slot + 4, &[PROTECTIVE]));
    let signed = SIGNATURES.iter().find(|(_, at, mark)| has(*at, mark)).map(|(name, ..)| *name);
    signed.or((has(510, b"\x55\xaa") && !protects).then_some("another boot sector"))
}

pub fn contains(bytes: &[u8], mark: &[u8]) -> bool {
    bytes.windows(mark.len()).any(|window| window == mark)
}
