//! A guest's config: read from an `xl.cfg` file, sent to a Toolstack, and checked again there.

use serde::{Deserialize, Serialize};
use vm_settings::qemu::Pc;
use xen_abi::sys::XOAR_NAME_SIZE;

use crate::settings::{self, Settings};
use crate::syntax::Value;
use crate::unsupported::{self, GUEST, Verdict};
use crate::{Checked, Diagnostic, Disk, Format, Located, Refusal, Source, Span, Vif};

/// As in `xl`.
const DEFAULT_MEMORY_MIB: u32 = 32;
const MAX_CMDLINE: usize = 2047;
/// What Xen's start-of-day page holds.
const MAX_PV_CMDLINE: usize = 1023;
/// A QemuVM has its guest's name behind this, which no guest's name can start with.
pub const QEMU_PREFIX: &str = "qemu/";
/// Of each kind.
const MAX_DEVICES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GuestType {
    #[default]
    Pv,
    Pvh,
    Hvm,
}

const TYPES: [(&str, GuestType); 3] =
    [("pv", GuestType::Pv), ("pvh", GuestType::Pvh), ("hvm", GuestType::Hvm)];

/// What follows a guest's shutdown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Destroy,
    Restart,
    Preserve,
}

/// With the part that is not done.
const ACTIONS: [(&str, (Action, Option<&str>)); 7] = [
    ("destroy", (Action::Destroy, None)),
    ("restart", (Action::Restart, None)),
    ("preserve", (Action::Preserve, None)),
    ("rename-restart", (Action::Restart, Some("rename-restart keeps no old domain"))),
    ("coredump-destroy", (Action::Destroy, Some("coredump-destroy writes no dump"))),
    ("coredump-restart", (Action::Restart, Some("coredump-restart writes no dump"))),
    ("soft-reset", (Action::Restart, Some("soft-reset is a full restart"))),
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guest {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: GuestType,
    pub memory_mib: Option<u32>,
    pub vcpus: Option<u32>,
    /// A path as written; `volumes::names_for` says which volume it means.
    pub kernel: Option<String>,
    pub ramdisk: Option<String>,
    /// `cmdline`, or else `root` and `extra` joined.
    pub cmdline: Option<String>,
    /// GRUB boots the kernel on the guest's own disk.
    pub bootloader: bool,
    /// An HVM guest has one, and no other.
    pub pc: Option<Pc>,
    pub disks: Vec<Disk>,
    pub vifs: Vec<Vif>,
    pub on_poweroff: Action,
    pub on_reboot: Action,
    pub on_watchdog: Action,
    pub on_crash: Action,
    /// What the file asks for and Xoar does not do.
    pub unsupported: Vec<Refusal>,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            name: String::new(),
            kind: GuestType::default(),
            memory_mib: None,
            vcpus: None,
            kernel: None,
            ramdisk: None,
            cmdline: None,
            bootloader: false,
            pc: None,
            disks: Vec::new(),
            vifs: Vec::new(),
            on_poweroff: Action::Destroy,
            on_reboot: Action::Restart,
            on_watchdog: Action::Destroy,
            on_crash: Action::Destroy,
            unsupported: Vec::new(),
        }
    }
}

/// Checks a guest's name.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    let longest = XOAR_NAME_SIZE as usize - 1;
    let help = if name.is_empty() || name.len() > longest {
        format!("use 1 to {longest} bytes")
    } else if name.bytes().all(|b| b.is_ascii_digit()) {
        "it would be taken for a domain id; add a letter".into()
    } else if name.starts_with('-') || name.bytes().all(|b| b == b'.') {
        "it would be taken for an option or a folder; start with a letter".into()
    } else if name.contains(|c: char| c.is_whitespace() || c.is_control() || c == '/') {
        "leave out spaces, slashes and control characters".into()
    } else {
        return Ok(());
    };
    Err(Refusal::new(format!("`{name}` cannot be a guest's name"), help))
}

impl Guest {
    /// Reads a file, then `key=value` overrides. Whether a host can run the result is in the
    /// warnings, and in [`Guest::runnable`]. An empty CD drive is left out.
    pub fn parse(source: &Source, overrides: &[String]) -> Result<Checked<Self>, Diagnostic> {
        let mut settings = Settings::read(source)?;
        for text in overrides {
            settings.apply(&Source::new("command line", &requoted(text)))?;
        }
        let mut checked = Self::from_settings(settings, source)?;
        checked.value.disks.retain(|disk| disk.format != Format::Empty);
        Ok(checked)
    }

    pub(crate) fn from_settings(
        mut settings: Settings,
        source: &Source,
    ) -> Result<Checked<Self>, Diagnostic> {
        if let Some(block) = &settings.block {
            let help = "put the file in a host's folder and run `xoar image`";
            return Err(block.span.error("a service VM cannot be created as a guest", help));
        }
        let name = settings.text("name")?;
        let mut reader = Reader { guest: Self::default(), settings };
        reader.kind()?;
        reader.sizes()?;
        reader.boot()?;
        reader.pc()?;
        reader.actions()?;
        reader.disks()?;
        reader.vifs()?;
        reader.unsupported();
        let Reader { mut guest, settings } = reader;
        let mut warnings = settings.finish()?;
        let name = name.ok_or_else(|| settings::missing("name", "\"NAME\"", source))?;
        check_name(&name).map_err(|refusal| refusal.at(&name.span))?;
        guest.name = name.value;
        warnings.extend(guest.check_limits().err().map(|r| Diagnostic::from(r).warning()));
        Ok(Checked { value: guest, warnings })
    }

    pub fn memory(&self) -> u32 {
        self.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB)
    }

    pub fn vcpu_count(&self) -> u32 {
        self.vcpus.unwrap_or(1)
    }

    /// Whether a host can run this, wherever it came from.
    pub fn runnable(&self) -> Result<(), Refusal> {
        check_name(&self.name)?;
        self.unsupported.first().cloned().map_or(Ok(()), Err)?;
        self.check_limits()?;
        for (index, disk) in self.disks.iter().enumerate() {
            disk.runnable()?;
            clash(&self.disks[..index], disk).map_or(Ok(()), |(_, refusal)| Err(refusal))?;
        }
        self.vifs.iter().try_for_each(Vif::runnable)
    }

    fn check_limits(&self) -> Result<(), Refusal> {
        let cmdline = self.cmdline.as_deref().unwrap_or_default();
        let hvm = self.kind == GuestType::Hvm;
        let longest = if self.kind == GuestType::Pv { MAX_PV_CMDLINE } else { MAX_CMDLINE };
        let longest_hvm_name = XOAR_NAME_SIZE as usize - 1 - QEMU_PREFIX.len();
        let (message, help) = if self.kernel.is_none() && !self.bootloader && !hvm {
            ("`kernel` is not set", "name a volume with a kernel, or set bootloader".into())
        } else if hvm && self.name.len() > longest_hvm_name {
            ("the name is too long for an HVM guest", format!("use {longest_hvm_name} bytes"))
        } else if self.memory() == 0 || self.vcpu_count() == 0 {
            ("`memory` or `vcpus` is 0", "give 1 or more".into())
        } else if cmdline.len() > longest || cmdline.contains('\0') {
            ("the command line does not fit", format!("use at most {longest} bytes, no NUL"))
        } else if self.disks.len().max(self.vifs.len()) > MAX_DEVICES {
            ("too many devices", format!("use at most {MAX_DEVICES} disks and {MAX_DEVICES} vifs"))
        } else {
            return Ok(());
        };
        Err(Refusal::new(message, help))
    }
}

/// A shell has usually eaten the quotes of `name="web"`, so an override's value may be bare.
fn requoted(text: &str) -> String {
    match text.split_once('=') {
        Some((key, value)) if !value.trim_start().starts_with(['"', '\'', '[']) => {
            let is_number = value.split(';').next().is_some_and(|n| n.parse::<u32>().is_ok());
            let escaped = value.trim().replace('\\', "\\\\").replace('"', "\\\"");
            if is_number { text.into() } else { format!("{key}=\"{escaped}\"") }
        }
        _ => text.into(),
    }
}

/// The earlier disk that has the same device number as `disk`.
fn clash(earlier: &[Disk], disk: &Disk) -> Option<(usize, Refusal)> {
    // Linux calls hda xvda.
    let place = |disk: &Disk| disk.number().map(|number| Disk::place(number).ok_or(number));
    let index = earlier.iter().position(|other| place(other) == place(disk))?;
    let message = format!("two disks are {}", disk.vdev);
    Some((index, Refusal::new(message, "give each disk its own vdev")))
}

pub(crate) struct Reader {
    pub guest: Guest,
    pub settings: Settings,
}

impl Reader {
    pub fn warn(&mut self, refusals: impl IntoIterator<Item = Refusal>, span: &Span) {
        self.settings.warnings.extend(refusals.into_iter().map(|r| r.at(span).warning()));
    }

    pub fn note(&mut self, verdict: Verdict, span: &Span) {
        let (Verdict::Refused(remark) | Verdict::PassedOver(remark)) = &verdict;
        self.warn([remark.clone()], span);
        if let Verdict::Refused(refusal) = verdict {
            self.guest.unsupported.push(refusal);
        }
    }

    fn kind(&mut self) -> Result<(), Diagnostic> {
        let kind = self.settings.choice("type", &TYPES)?;
        let builders = [("generic", GuestType::Pv), ("hvm", GuestType::Hvm)];
        let builder = self.settings.choice("builder", &builders)?;
        if let (Some(kind), Some(builder)) = (&kind, &builder)
            && kind.value != builder.value
        {
            let error = builder.span.error("`builder` contradicts `type`", "remove builder");
            return Err(error.against(&kind.span));
        }
        self.guest.kind = kind.or(builder).map(|kind| kind.value).unwrap_or_default();
        Ok(())
    }

    fn sizes(&mut self) -> Result<(), Diagnostic> {
        self.guest.memory_mib = self.size("memory", "maxmem")?;
        self.guest.vcpus = self.size("vcpus", "maxvcpus")?;
        Ok(())
    }

    fn size(&mut self, key: &'static str, most: &'static str) -> Result<Option<u32>, Diagnostic> {
        let (size, limit) = (self.settings.count(key)?, self.settings.count(most)?);
        match (&size, limit) {
            (Some(size), Some(limit)) if limit.value < size.value => {
                let message = format!("`{most}` is below `{key}`");
                return Err(limit
                    .span
                    .error(message, format!("remove {most}"))
                    .against(&size.span));
            }
            (size, Some(limit)) if size.as_deref() != Some(&limit.value) => {
                let help = format!("a running guest cannot grow; set {key} alone");
                self.note(Verdict::passed_over(most, &help), &limit.span);
            }
            _ => {}
        }
        Ok(size.map(|size| size.value))
    }

    fn actions(&mut self) -> Result<(), Diagnostic> {
        let Self { guest, settings } = self;
        for (key, slot) in [
            ("on_poweroff", &mut guest.on_poweroff),
            ("on_reboot", &mut guest.on_reboot),
            ("on_watchdog", &mut guest.on_watchdog),
            ("on_crash", &mut guest.on_crash),
        ] {
            if let Some(Located { value: (action, undone), span }) =
                settings.choice(key, &ACTIONS)?
            {
                *slot = action;
                let help = "use destroy, restart or preserve";
                settings.warnings.extend(undone.map(|undone| span.error(undone, help).warning()));
            }
        }
        Ok(())
    }

    fn disks(&mut self) -> Result<(), Diagnostic> {
        let specs = self.settings.list("disk")?;
        for spec in &specs {
            let (disk, remarks) = Disk::parse(spec).map_err(|refusal| refusal.at(&spec.span))?;
            // A guest with more is refused anyway, and comparing them all would take long.
            let earlier = &self.guest.disks[..self.guest.disks.len().min(MAX_DEVICES)];
            if let Some((first, refusal)) = clash(earlier, &disk) {
                return Err(refusal.at(&spec.span).against(&specs[first].span));
            }
            self.warn(remarks.into_iter().chain(disk.unsupported.clone()), &spec.span);
            self.guest.disks.push(disk);
        }
        Ok(())
    }

    fn vifs(&mut self) -> Result<(), Diagnostic> {
        let specs = self.settings.list("vif")?;
        for spec in &specs {
            let (vif, remarks) = Vif::parse(spec).map_err(|refusal| refusal.at(&spec.span))?;
            self.warn(remarks.into_iter().chain(vif.unsupported.clone()), &spec.span);
            self.guest.vifs.push(vif);
        }
        // The paper's Figure 4 reads as if the tag were a list item of its own.
        let tagged = |vif: &Vif| vif.constraint_group.is_some();
        if let Some(index) = self.guest.vifs.iter().position(|vif| !tagged(vif))
            && self.guest.vifs.iter().any(tagged)
        {
            let message = "this vif has no constraint_group, though another has";
            self.warn(
                [Refusal::new(message, "a tag covers only its own string")],
                &specs[index].span,
            );
        }
        Ok(())
    }

    fn unsupported(&mut self) {
        for setting in unsupported::all(GUEST) {
            let Some(Located { value, span }) = self.settings.value(setting.key()) else {
                continue;
            };
            let verdict = match value {
                Value::Text(text) => setting.judge(&text),
                Value::List(items) if items.is_empty() => None,
                Value::List(_) => setting.judge("[]"),
            };
            if let Some(verdict) = verdict {
                self.note(verdict, &span);
            }
        }
    }
}
