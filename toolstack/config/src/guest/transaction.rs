//! The keys that make a guest's run a transaction. A rule that is in doubt is an error, since one
//! that meant nothing would forbid nothing.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use xen_abi::sys::XOAR_NAME_SIZE;

use super::reader::Reader;
use super::{Guest, MAX_DEVICES};
use crate::overrides::HIDDEN;
use crate::settings::{choose, name_of};
use crate::{Diagnostic, Disk, Format, Located, Refusal, Source, quoted, quoted_list};

pub const MAX_RULES: usize = 64;
const MAX_PATH: usize = 256;
/// The scanner, the recorder and the Inspector have the guest's name with these behind it.
pub const SCANNER_SUFFIX: &str = ".scanner";
pub const RECORDER_SUFFIX: &str = ".recorder";
pub const INSPECTOR_SUFFIX: &str = ".inspector";

const ACCESSES: [(&str, Access); 2] = [("read", Access::Read), ("write", Access::Write)];
const ENDINGS: [(&str, Ending); 3] =
    [("policy", Ending::Policy), ("ask", Ending::Ask), ("abort", Ending::Abort)];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Transaction {
    pub deny: Vec<Rule>,
    /// This is the text of the scanner's config. A guest's record has it empty, since it may hold
    /// secrets.
    pub check: Option<String>,
    pub end: Ending,
}

/// What becomes of a run that has given no reason to abort.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    #[default]
    Policy,
    Ask,
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub access: Access,
    /// Without a vdev it is for every disk.
    pub vdev: Option<String>,
    /// It is absolute, and has no empty part, no `.` and no `..`.
    pub path: String,
}

/// A guest's part in a transaction that has begun. No config can say this.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: String,
    /// Each is a volume of the transaction, and the volume that it stands for.
    pub overlays: Vec<(String, String)>,
}

impl FromStr for Rule {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let example = "write a rule such as write:/usr/local/bin or read:xvdb:/secret";
        let refuse = |message: &str, help: &str| Err(Refusal::new(message, help));
        let Some((head, path)) = text.split_once('/') else {
            return refuse("this rule has no path that starts with a slash", example);
        };
        let (access, vdev) = match Vec::from_iter(head.split(':').map(str::trim))[..] {
            [access, ""] => (access, None),
            [access, vdev, ""] => (access, Some(vdev)),
            [_] => return refuse("this rule does not start with read: or write:", example),
            _ => return refuse("this rule's path does not start with a slash", example),
        };
        let access = choose("kind of rule", access, &ACCESSES)?;
        vdev.map(Disk::number_of).transpose()?;

        let (path, lower) = (path.trim_end(), path.to_ascii_lowercase());
        let names = Vec::from_iter(path.split('/').filter(|name| !name.is_empty()));
        if path.contains(['*', '?', '[', '{']) {
            refuse("a rule takes no wildcard", "name the folder; a rule covers all that is in it")
        } else if ACCESSES.iter().any(|(word, _)| lower.contains(&format!("{word}:")))
            || [",/", ";/", ":/", " /"].iter().any(|joint| path.contains(joint))
        {
            refuse("this looks like two rules", "give each rule quotes of its own, and a comma")
        } else if names.iter().any(|name| matches!(*name, "." | "..")) {
            refuse("a rule's path has no `.` and no `..`", "write the path that it leads to")
        } else if path.contains(|c: char| c.is_control() || c == '\\' || c == '\u{fffd}')
            || names.iter().any(|name| name.trim() != *name)
            || path.ends_with([',', ';'])
        {
            refuse("a rule's path has a stray character", "remove it, or name the folder above")
        } else if path.len() >= MAX_PATH {
            refuse("this rule's path is too long", &format!("use at most {MAX_PATH} bytes"))
        } else {
            Ok(Self { access, vdev: vdev.map(String::from), path: format!("/{}", names.join("/")) })
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let vdev = self.vdev.as_ref().map(|vdev| format!("{vdev}:")).unwrap_or_default();
        write!(f, "{}:{vdev}{}", name_of(self.access, &ACCESSES), self.path)
    }
}

impl Rule {
    pub fn covers(&self, vdev: &str) -> bool {
        self.vdev.as_ref().is_none_or(|own| Disk::number_of(own) == Disk::number_of(vdev))
    }
}

impl Transaction {
    /// Returns the keys and values that read as this.
    pub(super) fn settings(&self) -> Vec<(&'static str, String)> {
        let rules = Vec::from_iter(self.deny.iter().map(Rule::to_string));
        let check = |text: &String| if text.is_empty() { HIDDEN.into() } else { quoted(text) };
        let mut settings = vec![("transaction", "1".into())];
        settings.extend((!rules.is_empty()).then(|| ("tx_deny", quoted_list(&rules))));
        settings.extend(self.check.as_ref().map(|text| ("tx_check", check(text))));
        settings.push(("tx_end", quoted(name_of(self.end, &ENDINGS))));
        settings
    }
}

/// Reads a scanner's config, which needs no name.
pub fn scanner(source: &Source, overrides: &[String]) -> Result<Guest, Diagnostic> {
    let scanner = Guest::parse(source, &[overrides, &["name=scanner".into()]].concat())?.value;
    if scanner.transaction.is_some() {
        let help = "remove `transaction` from the scanner's file";
        return Err(Refusal::new("a scanner cannot be a transaction itself", help).into());
    }
    Ok(scanner)
}

impl Guest {
    /// Returns the name of the volume that one of its disks stands for.
    pub fn volume_behind<'a>(&'a self, volume: &'a str) -> &'a str {
        let mut overlays = self.member.iter().flat_map(|member| &member.overlays);
        overlays.find(|(overlay, _)| overlay == volume).map_or(volume, |(_, behind)| behind)
    }

    pub(super) fn check_transaction(&self) -> Result<(), Refusal> {
        let longest = XOAR_NAME_SIZE as usize - 1 - INSPECTOR_SUFFIX.len();
        if self.transaction.is_none() {
            Ok(())
        } else if self.name.len() > longest {
            let help = format!("use {longest} bytes");
            Err(Refusal::new("the name is too long for a transaction", help))
        } else if self.vifs.iter().filter(|vif| vif.manifest.is_some()).count() > 1 {
            Err(Refusal::new("a transaction has at most one vif", "remove the others"))
        } else {
            Ok(())
        }
    }
}

impl Reader {
    /// The disks must have been read.
    pub(super) fn transaction(&mut self) -> Result<(), Diagnostic> {
        let (is_on, rules) = (self.flag("transaction")?, self.settings.list("tx_deny")?);
        let check = self.settings.text("tx_check")?.filter(|text| !text.is_empty());
        let end = self.settings.choice("tx_end", &ENDINGS)?;
        let spans = [rules.first(), check.as_ref()].map(|text| Some(&text?.span));
        let first = spans.into_iter().flatten().chain(end.as_ref().map(|it| &it.span)).next();
        if !is_on.is_some_and(|flag| flag.value) {
            let message =
                "this has no effect without a transaction, and the guest would write at once";
            return first.map_or(Ok(()), |span| Err(span.error(message, "add transaction = 1")));
        }
        if let Some(extra) = rules.get(MAX_RULES) {
            return Err(extra.span.error("too many rules", format!("use at most {MAX_RULES}")));
        }
        let deny = rules.iter().map(|rule| self.rule(rule).map_err(|it| it.at(&rule.span)));
        let deny = deny.collect::<Result<_, _>>()?;
        if let Some(text) = &check
            && let Err(refusal) = self.scanner(text)
        {
            self.warn([refusal.clone()], &text.span);
            self.guest.unsupported.push(refusal);
        }
        let (check, end) = (check.map(|it| it.value), end.map(|it| it.value).unwrap_or_default());
        self.guest.transaction = Some(Transaction { deny, check, end });
        Ok(())
    }

    fn filled_disks(&self) -> impl Iterator<Item = &Disk> {
        self.guest.disks.iter().filter(|disk| disk.format != Format::Empty)
    }

    fn rule(&self, text: &str) -> Result<Rule, Refusal> {
        let rule: Rule = text.parse()?;
        match &rule.vdev {
            _ if self.filled_disks().any(|disk| rule.covers(&disk.vdev)) => Ok(rule),
            Some(vdev) => {
                Err(Refusal::new(format!("the guest has no disk {vdev}"), "name one of `disk`"))
            }
            None => Err(Refusal::new("the guest has no disk for this rule", "add one to `disk`")),
        }
    }

    fn scanner(&self, text: &Located<String>) -> Result<(), Refusal> {
        if !text.contains('\n') {
            let help =
                "the host reads no files; let `xoar` read the config, or give the file's text";
            return Err(Refusal::new("`tx_check` is not the text of a config", help));
        }
        let about =
            |message, help| Refusal::new(format!("in the scanner's config: {message}"), help);
        let read = scanner(&Source::new("tx_check", text), &[])
            .map_err(|it| about(it.message, it.help))?;
        read.runnable().map_err(|it| about(it.message, it.help))?;
        if read.disks.len() + self.filled_disks().count() > MAX_DEVICES {
            let help = format!("it gets the guest's disks too, and has at most {MAX_DEVICES}");
            return Err(Refusal::new("the scanner has too many disks", help));
        }
        Ok(())
    }
}
