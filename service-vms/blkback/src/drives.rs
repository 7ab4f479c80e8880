//! The controller's disks and their identities, as Linux shows them in sysfs. Trusts the kernel.
//! What a disk says of itself is cut down to short, plain text.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use volumes::protocol::{Identity, MAX_LABEL};
use volumes::{Controller, Medium};

use crate::disk::Disk;
use crate::queue::Queue;

const SYSFS: &str = "/sys/block";
const PATIENCE: Duration = Duration::from_secs(120);
/// A SCSI page of vital product data starts with a header of this length.
const VPD_HEADER: usize = 4;

/// Waits for the driver to find a disk.
pub fn wait(queue: &Arc<Mutex<Queue>>) -> Result<Controller<Disk>> {
    let started = Instant::now();
    loop {
        let controller = all(queue);
        if !controller.0.is_empty() {
            return Ok(controller);
        }
        ensure!(
            started.elapsed() < PATIENCE,
            "no disk appeared; assign this VM a controller that has one, and a driver in docs/linux.md"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn all(queue: &Arc<Mutex<Queue>>) -> Controller<Disk> {
    let entries = fs::read_dir(SYSFS).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
    names.sort();
    let open = |(name, (model, serial)): (&String, _)| {
        let mut disk = Disk::open(&Path::new("/dev").join(name), queue).ok()?;
        Some((Identity { model, serial, bytes: disk.bytes().ok()? }, disk))
    };
    Controller(names.iter().zip(labels(Path::new(SYSFS), &names)).filter_map(open).collect())
}

/// The model and the serial number of each disk. Where a serial number is missing or shared, as
/// by the namespaces of an NVMe drive, the disk's place on the controller is added.
fn labels(sysfs: &Path, names: &[String]) -> Vec<(String, String)> {
    let read = |name: &str, file: &str, skipped: usize| {
        let bytes = fs::read(sysfs.join(name).join(file)).ok()?;
        let plain = bytes.iter().skip(skipped).map(|&byte| char::from(byte));
        let plain = plain.filter(|c| matches!(c, ' '..='~') && !"\"\\".contains(*c));
        let text = String::from_iter(plain).trim().chars().take(MAX_LABEL).collect::<String>();
        (!text.is_empty()).then_some(text)
    };
    // NVMe, virtio-blk, and SCSI or SATA each have their own file.
    let places = [("device/serial", 0), ("serial", 0), ("device/vpd_pg80", VPD_HEADER)];
    let serial = |name: &String| places.iter().find_map(|(file, skip)| read(name, file, *skip));
    let serials = Vec::from_iter(names.iter().map(serial));
    let label = |(name, serial): (&String, &Option<String>)| {
        let place = read(name, "nsid", 0).unwrap_or_else(|| name.clone());
        let is_alone = serials.iter().filter(|other| *other == serial).count() == 1;
        let serial = match serial {
            Some(serial) if is_alone => serial.clone(),
            Some(serial) => format!("{serial}/{place}"),
            None => name.clone(),
        };
        let unnamed = || if name.starts_with("vd") { "virtio-blk" } else { "unknown" }.into();
        (read(name, "device/model", 0).unwrap_or_else(unnamed), serial)
    };
    names.iter().zip(&serials).map(label).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_disk_gets_a_plain_serial_number_of_its_own() {
        let sysfs = tempfile::tempdir().unwrap();
        for (file, content) in [
            ("nvme0n1/device/model", "Fast \x1b\"SSD\"     \n"),
            ("nvme0n1/device/serial", "S1   \n"),
            ("nvme0n1/nsid", "7\n"),
            ("nvme0n2/device/serial", "S1   \n"),
            ("nvme0n2/nsid", "9\n"),
            ("sda/device/vpd_pg80", "\0?\0$  WD-42"),
            ("vda/serial", ""),
        ] {
            let path = sysfs.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let found = labels(sysfs.path(), &["nvme0n1", "nvme0n2", "sda", "vda"].map(String::from));
        let serials = Vec::from_iter(found.iter().map(|(_, serial)| serial));
        assert_eq!(serials, ["S1/7", "S1/9", "WD-42", "vda"]);
        assert_eq!([&found[0].0, &found[3].0], ["Fast SSD", "virtio-blk"]);
    }
}
