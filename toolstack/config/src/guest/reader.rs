//! Reads a guest's settings, key by key.

use super::{MAX_DEVICES, check_name, clash};
use crate::overrides::overridden;
use crate::settings::{self, Settings};
use crate::syntax::Value;
use crate::unsupported::{self, GUEST, Verdict};
use crate::{
    Action, Checked, Diagnostic, Disk, Format, Guest, GuestType, Located, Refusal, Source, Span,
    Vif,
};

const TYPES: [(&str, GuestType); 3] =
    [("pv", GuestType::Pv), ("pvh", GuestType::Pvh), ("hvm", GuestType::Hvm)];

/// With the part that is not done.
const ACTIONS: [(&str, (Action, Option<&str>)); 7] = [
    ("destroy", (Action::Destroy, None)),
    ("restart", (Action::Restart, None)),
    ("preserve", (Action::Preserve, None)),
    ("rename-restart", (Action::Restart, Some("rename-restart keeps no old domain"))),
    ("coredump-destroy", (Action::CoredumpDestroy, None)),
    ("coredump-restart", (Action::CoredumpRestart, None)),
    ("soft-reset", (Action::Restart, Some("soft-reset is a full restart"))),
];

impl Guest {
    /// Reads a file, then `key=value` overrides. [`Guest::runnable`] says whether a host
    /// can run the result. An empty CD drive is left out, unless the guest's PC has it.
    pub fn parse(source: &Source, overrides: &[String]) -> Result<Checked<Self>, Diagnostic> {
        let mut checked = Self::from_settings(overridden(source, overrides)?, source)?;
        let kind = checked.value.kind;
        checked.value.disks.retain(|disk| disk.format != Format::Empty || disk.is_cd_drive(kind));
        Ok(checked)
    }

    /// The entries of a list such as `disk`, as they are written.
    pub fn list(
        source: &Source,
        overrides: &[String],
        key: &'static str,
    ) -> Result<Vec<String>, Diagnostic> {
        Ok(overridden(source, overrides)?.list(key)?.into_iter().map(|spec| spec.value).collect())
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
        reader.private()?;
        reader.kind()?;
        reader.shares()?;
        reader.boot()?;
        reader.pc()?;
        reader.uuid()?;
        reader.clock()?;
        reader.actions()?;
        reader.disks()?;
        reader.vifs()?;
        reader.cloud()?;
        reader.transaction()?;
        reader.spares(name.as_ref().map_or("", |name| name))?;
        reader.unsupported();
        let Reader { mut guest, settings } = reader;
        let warnings = settings.finish()?;
        let name = name.ok_or_else(|| settings::missing("name", "\"NAME\"", source))?;
        check_name(&name).map_err(|refusal| refusal.at(&name.span))?;
        guest.name = name.value;
        Ok(Checked { value: guest, warnings })
    }
}

pub(super) struct Reader {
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
        // This is how `xl` is asked for a PV guest in the shim.
        if self.guest.kind == GuestType::Pvh
            && let Some(shim) = self.settings.text("pvshim")?
            && settings::number("pvshim", &shim).map_err(|refusal| refusal.at(&shim.span))? != 0
        {
            self.guest.kind = GuestType::Pv;
        }
        Ok(())
    }

    fn uuid(&mut self) -> Result<(), Diagnostic> {
        let Some(text) = self.settings.text("uuid")? else { return Ok(()) };
        let help = "write 32 hexadecimal digits, as `uuidgen` prints them";
        let uuid = text.trim().parse().map_err(|_| text.span.error("this is no UUID", help))?;
        self.guest.uuid = Some(uuid);
        Ok(())
    }

    /// Reads a setting that is on unless it is 0.
    pub fn flag(&mut self, key: &'static str) -> Result<Option<Located<bool>>, Diagnostic> {
        let Some(text) = self.settings.text(key)? else { return Ok(None) };
        let number = settings::number(key, &text).map_err(|refusal| refusal.at(&text.span))?;
        Ok(Some(text.span.holds(number != 0)))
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
            self.warn(disk.left_out().filter(|_| !disk.is_cd_drive(self.guest.kind)), &spec.span);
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
        self.manifests(&specs)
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
