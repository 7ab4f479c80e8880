//! A guest's disk, in the positional, keyword and prefixed forms of `xl-disk-configuration(5)`.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vm_settings::qemu::{IDE_DRIVES, Place, SCSI_DRIVES};

use crate::settings::{choose, name_of};
use crate::spec::file_name;
use crate::unsupported::{self, DISK, Verdict};
use crate::vdev::device_number;
use crate::{DiskOptions, Refusal, spec, spelling};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Raw,
    Qcow,
    Qcow2,
    Vhd,
    Qed,
    /// A CD-ROM drive with no medium.
    Empty,
}

const FORMATS: [(&str, Format); 6] = [
    ("raw", Format::Raw),
    ("qcow", Format::Qcow),
    ("qcow2", Format::Qcow2),
    ("vhd", Format::Vhd),
    ("qed", Format::Qed),
    ("empty", Format::Empty),
];
const KEYS: [&str; 7] =
    ["target", "format", "vdev", "access", "devtype", "backend", "constraint_group"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Disk {
    /// The path, less any `phy:` or `file:`. `volumes::names_for` says which volume it means.
    pub target: String,
    pub vdev: String,
    pub format: Format,
    pub writable: bool,
    pub cdrom: bool,
    pub backend: Option<String>,
    pub constraint_group: Option<String>,
    #[serde(skip_serializing_if = "DiskOptions::is_default")]
    pub options: DiskOptions,
    /// What the spec asks for and Xoar does not do.
    pub unsupported: Vec<Refusal>,
}

impl Disk {
    /// The number that stands for `vdev` in XenStore.
    pub fn number(&self) -> Result<u32, Refusal> {
        Self::number_of(&self.vdev)
    }

    pub fn number_of(vdev: &str) -> Result<u32, Refusal> {
        device_number(vdev).ok_or_else(|| {
            let help = "use a name such as xvda, xvdb1, hda or sda";
            Refusal::new(format!("`{vdev}` is not a virtual disk's name"), help)
        })
    }

    /// Where the disk with that number is in an HVM guest's PC, if anywhere.
    pub fn place(number: u32) -> Option<Place> {
        let is = |bus: &str, index: u8| {
            device_number(&format!("{bus}{}", char::from(b'a' + index))) == Some(number)
        };
        let ide = (0..IDE_DRIVES).find(|&index| is("hd", index) || is("xvd", index));
        ide.map(Place::Ide).or((0..SCSI_DRIVES).find(|&index| is("sd", index)).map(Place::Scsi))
    }

    /// Writes a spec for this disk as a raw volume.
    pub fn to_spec(&self) -> String {
        let Self { target, vdev, backend, constraint_group, .. } = self;
        let mut words = Vec::from_iter(backend.iter().map(|name| format!("backend={name}")));
        words.extend(constraint_group.iter().map(|tag| format!("constraint_group={tag}")));
        words.extend(self.cdrom.then(|| "devtype=cdrom".into()));
        words.extend(self.options.words());
        let access = if self.writable { "rw" } else { "ro" };
        words.push(format!("vdev={vdev},access={access},target={target}"));
        words.join(",")
    }

    fn validate(&self) -> Result<(), Refusal> {
        self.number()?;
        if file_name(&self.target).is_empty() && self.format != Format::Empty {
            let message = format!("disk {} names no volume", self.vdev);
            return Err(Refusal::new(message, "write 'VOLUME,raw,xvda,rw'"));
        }
        spec::check_placement(self.backend.as_deref(), self.constraint_group.as_deref())
    }

    /// What is passed over of its format. An import has turned qcow2 into a raw volume.
    fn format_remark(&self) -> Option<Verdict> {
        let (setting, help) = match self.format {
            Format::Raw | Format::Qcow2 => return None,
            Format::Empty => {
                ("an empty drive".into(), "it cannot be filled later, so it is left out")
            }
            other => (
                format!("format={}", name_of(other, &FORMATS)),
                "volumes are raw; run `qemu-img convert` on the image before you import it",
            ),
        };
        Some(Verdict::passed_over(&setting, help))
    }

    /// The protocol of a target that is no path, by QEMU's rule: a colon comes before any slash.
    fn protocol(&self) -> Option<&str> {
        let (protocol, _) = self.target.split_once(':')?;
        let plain = protocol.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-_".contains(&b));
        let is_local = ["file", "host_device", "host_cdrom"].contains(&protocol);
        (plain && protocol.starts_with(char::is_alphabetic) && !is_local).then_some(protocol)
    }

    /// Whether a host can attach this, wherever it came from.
    pub fn runnable(&self) -> Result<(), Refusal> {
        self.validate()?;
        self.unsupported.first().cloned().map_or(Ok(()), Err)
    }
}

/// A spec in the course of being read.
#[derive(Default)]
struct Draft {
    disk: Disk,
    given: Vec<String>,
    remarks: Vec<Refusal>,
    /// After `phy:` and its kin the format has no position.
    prefixed: bool,
}

impl Draft {
    fn has(&self, key: &str) -> bool {
        self.given.iter().any(|given| given == key)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), Refusal> {
        let repeatable = match key {
            "target" => self.disk.target.is_empty(),
            "devtype" => self.disk.cdrom == (value == "cdrom"),
            _ => false,
        };
        if self.has(key) && !repeatable {
            return Err(spec::twice(key));
        }
        self.given.push(key.into());
        let disk = &mut self.disk;
        match key {
            "target" => disk.target = value.into(),
            "format" | "access" | "script" | "backendtype" | "specification" | "devtype"
                if value.is_empty() => {}
            "format" => disk.format = choose("disk format", value, &FORMATS)?,
            "vdev" => match value.split_once(':') {
                Some((vdev, devtype)) => {
                    disk.vdev = vdev.into();
                    self.set("devtype", devtype)?;
                }
                None => disk.vdev = value.into(),
            },
            "access" => {
                let modes = [("rw", true), ("w", true), ("ro", false), ("r", false)];
                disk.writable = choose("access", value, &modes)?;
            }
            "devtype" => disk.cdrom = choose(key, value, &[("disk", false), ("cdrom", true)])?,
            "backend" => disk.backend = spec::backend(value),
            "constraint_group" => disk.constraint_group = Some(value.into()),
            _ if DiskOptions::KEYS.contains(&key) => disk.options.set(key, value)?,
            _ => {
                let Some(setting) = unsupported::find(DISK, key) else {
                    spelling::refuse_protection(key)?;
                    let help = spelling::one_of(key, KEYS.into_iter().chain(DiskOptions::KEYS));
                    return Err(Refusal::new(format!("unknown disk key `{key}`"), help));
                };
                if let Some(verdict) = setting.judge(value) {
                    verdict.add_to(&mut disk.unsupported, &mut self.remarks);
                }
            }
        }
        Ok(())
    }

    /// Takes the prefixes of the old `xend` syntax off a word.
    fn unprefixed<'a>(&mut self, mut word: &'a str) -> Result<&'a str, Refusal> {
        while let Some((prefix, rest)) = word.split_once(':') {
            match prefix {
                "phy" | "file" | "tap" | "tap2" | "tapdisk" | "aio" | "ioemu" => {}
                "raw" | "qcow" | "qcow2" | "vhd" | "qed" => self.set("format", prefix)?,
                "drbd" | "iscsi" | "nbd" | "enbd" => {
                    self.set("script", &format!("block-{prefix}"))?;
                }
                _ => break,
            }
            self.prefixed = true;
            word = rest.trim_start();
        }
        Ok(word)
    }

    fn positional(&mut self, word: &str) -> Result<(), Refusal> {
        let word = self.unprefixed(word)?;
        // An empty drive in that syntax has no prefix, as in `,hdc:cdrom,r`.
        self.prefixed |= self.disk.target.is_empty() && word.ends_with(":cdrom");
        let slots = ["target", "format", "vdev", "access"];
        let skipped = |slot: &str| slot == "format" && self.prefixed;
        match slots.into_iter().find(|slot| !self.has(slot) && !skipped(slot)) {
            // The old syntax, with a prefix that `xl` does not know either.
            Some("format") if device_number(word).is_some() && self.disk.protocol().is_some() => {
                self.prefixed = true;
                self.set("vdev", word)
            }
            Some("format") if device_number(word).is_some() => Err(Refusal::new(
                format!("`{word}` stands where the format belongs"),
                format!("the order is target,format,vdev,access: put `raw,` before `{word}`"),
            )),
            Some(slot) => self.set(slot, word),
            None if word.is_empty() => Ok(()),
            None => {
                spelling::refuse_protection(word)?;
                let help = "the order is target,format,vdev,access; the rest is key=value";
                Err(Refusal::new(format!("`{word}` is one value too many"), help))
            }
        }
    }

    /// `target=` takes the rest of the spec, except a tag that would otherwise be lost in it.
    fn trailing_target(&mut self, parts: &[&str]) -> Result<(), Refusal> {
        let mut path = Vec::new();
        for part in parts {
            let (key, value) = part.split_once('=').unwrap_or((part, ""));
            match key.trim() {
                _ if path.is_empty() => path.push(value),
                key @ "constraint_group" => self.set(key, value.trim())?,
                key @ ("iops" | "bps") => {
                    let message = format!("`{key}` would be a part of the target");
                    return Err(Refusal::new(message, "put target= last"));
                }
                key => {
                    spelling::refuse_protection(key)?;
                    path.push(part);
                }
            }
        }
        self.set("target", path.join(",").trim().trim_end_matches(','))
    }
}

impl FromStr for Disk {
    type Err = Refusal;

    /// A spec on its own has nowhere to put a warning, so what would get one is refused.
    fn from_str(text: &str) -> Result<Self, Refusal> {
        let (disk, remarks) = Self::parse(text)?;
        remarks.into_iter().next().map_or(Ok(disk), Err)
    }
}

impl Disk {
    /// Reads a spec. The second result has a remark for each setting that is passed over.
    pub(crate) fn parse(text: &str) -> Result<(Self, Vec<Refusal>), Refusal> {
        let mut draft = Draft::default();
        draft.disk.writable = true;
        let parts: Vec<&str> = text.split(',').collect();
        let is_key = |key: &str| {
            key.trim().bytes().all(|b| b.is_ascii_alphanumeric() || b"-_ ".contains(&b))
        };
        for (index, part) in parts.iter().map(|part| part.trim()).enumerate() {
            match part.split_once('=').filter(|(key, _)| is_key(key)) {
                Some((key, _)) if key.trim() == "target" => {
                    draft.trailing_target(&parts[index..])?;
                    break;
                }
                Some((key, value)) => draft.set(key.trim(), value.trim())?,
                None => match part {
                    "cdrom" => draft.set("devtype", part)?,
                    "discard" => draft.set("discard", "1")?,
                    "no-discard" => draft.set("discard", "0")?,
                    "direct-io-safe" | "trusted" | "no-colo" => {}
                    "colo" | "untrusted" => draft.set(part, "")?,
                    _ => draft.positional(part)?,
                },
            }
        }
        if !draft.has("vdev") {
            let mut help = "write 'VOLUME,raw,xvda,rw'".to_owned();
            if draft.disk.target.contains("vdev=") {
                help = "target= takes the rest of the string, so put it last".into();
            }
            return Err(Refusal::new("the disk has no vdev", help));
        }
        let Draft { mut disk, mut remarks, .. } = draft;
        if disk.cdrom {
            disk.writable = false;
            disk.format = if disk.target.is_empty() { Format::Empty } else { disk.format };
        }
        disk.validate()?;
        if let Some(protocol) = disk.protocol() {
            let help =
                "disks are volumes, so import the data as one; write ./ before a file's name";
            Verdict::refused(&format!("target={protocol}:"), help)
                .add_to(&mut disk.unsupported, &mut remarks);
        }
        if let Some(verdict) = disk.format_remark() {
            verdict.add_to(&mut disk.unsupported, &mut remarks);
        }
        Ok((disk, remarks))
    }
}
