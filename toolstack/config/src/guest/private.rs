//! A guest's private applications. Any slip in one's config is an error, since an unmatched call
//! goes to the guest.

use private_protocol::{Resource, Route, normalise, side_of};
use serde::{Deserialize, Serialize};
use xen_abi::sys::XOAR_NAME_SIZE;

use super::reader::Reader;
use super::{Guest, MAX_DEVICES};
use crate::settings::{self, Settings};
use crate::{Diagnostic, Located, Refusal, Source, quoted, quoted_list};

/// An application's VM is called `private/GUEST/NAME`.
pub const PRIVATE_PREFIX: &str = "private/";
pub const MAX_PRIVATE: usize = 4;
/// What `Guest::other_volumes` calls an application's image and files.
pub const PRIVATE_ROLE: &str = "private";
const CLASS: &str = "private";
const MAX_NAME: usize = 16;
const MAX_FILES: usize = 8;
const MAX_ROUTES: usize = 64;
const MAX_EXTRA: usize = 1024;
const DEFAULT_MIB: u32 = 8;
const MEMORY_MIB: std::ops::RangeInclusive<u32> = 4..=1024;
/// A backup or a migration carries this many volumes.
const MAX_VOLUMES: usize = MAX_DEVICES + 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Application {
    pub name: String,
    /// This and the second of each file are paths as written, each of which means a volume.
    pub image: String,
    /// The first of each is its normalised path in the application.
    pub files: Vec<(String, String)>,
    pub routes: Vec<Route>,
    pub memory_mib: u32,
    pub extra: String,
}

impl Application {
    /// Whether a file says that it is an application's.
    pub(crate) fn is_config(source: &Source) -> Result<bool, Diagnostic> {
        let class = Settings::read(source)?.text("class")?;
        Ok(class.is_some_and(|class| class.eq_ignore_ascii_case(CLASS)))
    }

    /// Without `name`, it is called after its file.
    pub fn parse(source: &Source) -> Result<Self, Diagnostic> {
        let mut settings = Settings::read(source)?;
        if let Some(block) = &settings.block {
            let help = "remove the block; a private application has no rights to choose";
            return Err(block.span.error("this is a service VM's file", help));
        }
        let class = settings.choice("class", &[(CLASS, ())])?;
        class.ok_or_else(|| settings::missing("class", "\"private\"", source))?;
        let name = settings.text("name")?.unwrap_or_else(|| {
            let stem = std::path::Path::new(&*source.name).file_stem().unwrap_or_default();
            source.span(0..0).holds(stem.to_string_lossy().into())
        });
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if !name.starts_with(|c: char| c.is_ascii_alphabetic())
            || name.len() > MAX_NAME
            || !name.chars().all(is_plain)
        {
            let message = format!("`{}` cannot be a private application's name", *name);
            let help = format!(
                "set `name` to {MAX_NAME} letters, digits, - and _ at most, a letter first"
            );
            return Err(name.span.error(message, help));
        }
        let image = settings.text("image")?.filter(|image| !image.is_empty());
        let image = image.ok_or_else(|| settings::missing("image", "\"VOLUME\"", source))?;
        require_name(&image, &image)?;
        let memory = settings.count("memory")?;
        if let Some(mib) = memory.as_ref().filter(|mib| !MEMORY_MIB.contains(mib)) {
            let help = format!("give {} to {} MiB", MEMORY_MIB.start(), MEMORY_MIB.end());
            return Err(mib.span.error("a private application cannot have that memory", help));
        }
        let extra = settings.text("extra")?;
        if let Some(text) = extra.as_ref().filter(|it| it.len() > MAX_EXTRA || it.contains('\0')) {
            let help = format!("use at most {MAX_EXTRA} bytes, no NUL");
            return Err(text.span.error("the command line does not fit", help));
        }
        let (routes, files) = (settings.list("routes")?, settings.list("files")?);
        if let Some(warning) = settings.finish()?.into_iter().next() {
            return Err(Diagnostic { severity: crate::Severity::Error, ..warning });
        }
        let routes = read_routes(&routes)?;
        Ok(Self {
            name: name.value,
            image: image.value,
            files: read_files(&files, &routes)?,
            routes,
            memory_mib: memory.map_or(DEFAULT_MIB, |mib| mib.value),
            extra: extra.map(|text| text.value).unwrap_or_default(),
        })
    }

    /// Writes the text of a config that reads as this.
    pub fn to_config(&self) -> String {
        let files = self.files.iter().map(|(path, volume)| format!("{path}={volume}"));
        let settings = [
            ("class", quoted(CLASS)),
            ("name", quoted(&self.name)),
            ("image", quoted(&self.image)),
            ("memory", self.memory_mib.to_string()),
            ("extra", quoted(&self.extra)),
            ("files", quoted_list(&Vec::from_iter(files))),
            ("routes", quoted_list(&Vec::from_iter(self.routes.iter().map(Route::to_string)))),
        ];
        settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }

    /// Returns the paths of its image and its files.
    pub fn volumes(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.image].into_iter().chain(self.files.iter_mut().map(|(_, volume)| volume))
    }

    pub fn vm_name(&self, guest: &str) -> String {
        format!("{PRIVATE_PREFIX}{guest}/{}", self.name)
    }
}

/// Splits a VM's name into those of the guest and the application.
pub fn split_private_name(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix(PRIVATE_PREFIX)?.split_once('/')
}

/// A path can come to mean a volume that somebody else makes later.
fn require_name(volume: &str, within: &Located<String>) -> Result<(), Diagnostic> {
    if volume.contains('/') {
        let help = "import the file with `xoar volume import NAME FILE`, and give that name";
        return Err(within.span.error(format!("`{volume}` is a path, and no volume's name"), help));
    }
    Ok(())
}

fn at_most(most: usize, what: &str, entries: &[Located<String>]) -> Result<(), Diagnostic> {
    let too_many = |extra: &Located<String>| {
        Err(extra.span.error(format!("too many {what}"), format!("use at most {most}")))
    };
    entries.get(most).map_or(Ok(()), too_many)
}

fn read_routes(entries: &[Located<String>]) -> Result<Vec<Route>, Diagnostic> {
    at_most(MAX_ROUTES, "routes", entries)?;
    let mut routes = Vec::<Route>::new();
    for text in entries {
        let help = "write routes such as 'disk:/keys/*=private', 'ui:*=private', 'network:*=guest'";
        let route = text.parse().map_err(|fault| text.span.error(format!("{fault}"), help))?;
        if let Some(index) = routes.iter().position(|other| other.has_target_of(&route)) {
            let error = text.span.error("two routes are for the same thing", "remove one");
            return Err(error.against(&entries[index].span));
        }
        routes.push(route);
    }
    Ok(routes)
}

fn read_files(
    entries: &[Located<String>],
    routes: &[Route],
) -> Result<Vec<(String, String)>, Diagnostic> {
    at_most(MAX_FILES, "private files", entries)?;
    let mut files = Vec::<(String, String)>::new();
    for text in entries {
        let parts =
            text.split_once('=').map(|(path, volume)| (normalise(path.trim()), volume.trim()));
        let Some((Some(path), volume)) = parts.filter(|it| !it.1.is_empty() && !it.1.contains('='))
        else {
            return Err(text
                .span
                .error("this is no PATH=VOLUME", "write one such as '/keys/host=web-host-key'"));
        };
        require_name(volume, text)?;
        let holds =
            |folder: &str, file: &str| format!("{file}/").starts_with(&format!("{folder}/"));
        if let Some(index) = files.iter().position(|(it, _)| holds(it, &path) || holds(&path, it)) {
            let error = text.span.error("two files have one place", "give each a path of its own");
            return Err(error.against(&entries[index].span));
        } else if side_of(routes, Resource::Disk(&path)).is_none() {
            let message = format!("no route covers {path}, so the guest's file would be opened");
            return Err(text.span.error(message, format!("add 'disk:{path}=private' to `routes`")));
        }
        files.push((path, volume.into()));
    }
    Ok(files)
}

impl Guest {
    /// Returns the value of `private` that reads as its applications.
    pub fn private_setting(&self) -> String {
        quoted_list(&Vec::from_iter(self.private.iter().map(Application::to_config)))
    }

    pub(super) fn check_private_names(&self) -> Result<(), Refusal> {
        let length = self.private.iter().map(|it| it.vm_name(&self.name).len()).max();
        match length.unwrap_or(0).saturating_sub(XOAR_NAME_SIZE as usize - 1) {
            0 => Ok(()),
            more => {
                let help = format!("shorten it, or the application's, by {more} bytes");
                Err(Refusal::new(
                    "the name is too long for a guest with a private application",
                    help,
                ))
            }
        }
    }

    pub(super) fn check_private(&self) -> Result<(), Refusal> {
        let count = self.disks.len() + self.other_volumes().count();
        if self.private.is_empty() || count <= MAX_VOLUMES {
            return Ok(());
        }
        let help = format!("use at most {MAX_VOLUMES}, with its kernel and its private files");
        Err(Refusal::new(format!("the guest has {count} volumes"), help))
    }
}

impl Reader {
    pub(super) fn private(&mut self) -> Result<(), Diagnostic> {
        if let Some(class) = self.settings.peek("class").filter(|it| it.eq_ignore_ascii_case(CLASS))
        {
            let help = "name this file in a guest's `private`, and create that guest";
            return Err(class.span.error("a private application cannot run by itself", help));
        }
        let entries = self.settings.strings("private")?;
        at_most(MAX_PRIVATE, "private applications", &entries)?;
        for text in &entries {
            if !text.contains('\n') {
                let help =
                    "the host reads no files; let `xoar` read the config, or give the file's text";
                let refusal =
                    Refusal::new("an entry of `private` is not the text of a config", help);
                self.warn([refusal.clone()], &text.span);
                self.guest.unsupported.push(refusal);
                continue;
            }
            let application = Application::parse(&Source::new("", text)).map_err(|it| {
                text.span
                    .error(format!("in a private application's config: {}", it.message), it.help)
            })?;
            if self.guest.private.iter().any(|other| other.name == application.name) {
                let message = format!("two private applications are called `{}`", application.name);
                return Err(text.span.error(message, "give one of them another `name`"));
            }
            self.guest.private.push(application);
        }
        Ok(())
    }
}
