//! Runs the real `xoar` command against one Toolstack.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::Value;
use xoar_lab::Lab;

use crate::stream::Stream;
use crate::{DEADLINE, part};

/// How a command ended, here or in a guest. A guest's standard error is in `stdout`.
#[derive(Debug)]
#[must_use = "check it with ok() or fails()"]
pub struct Output {
    pub command: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Runs a program on this machine with `input`, for [`DEADLINE`] at most.
    #[track_caller]
    pub fn of(command: &mut Command, input: &[u8]) -> Self {
        let shown = format!("{command:?}");
        let spawned =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("{shown}: {error}; run `make`"));
        let mut stdout = Stream::new(child.stdout.take().expect("piped"), None);
        let mut stderr = Stream::new(child.stderr.take().expect("piped"), None);
        let (mut stdin, input) = (child.stdin.take().expect("piped"), input.to_vec());
        std::thread::spawn(move || stdin.write_all(&input));

        let deadline = Instant::now() + DEADLINE;
        match (stdout.rest(deadline), stderr.rest(deadline)) {
            (Ok(stdout), Ok(stderr)) => {
                let status = child.wait().expect("waiting for a child").code().unwrap_or(-1);
                Self { command: shown, status, stdout, stderr }
            }
            unfinished => {
                let _ = child.kill();
                let _ = child.wait();
                panic!("{shown} did not end: {unfinished:?}");
            }
        }
    }

    /// Asserts success, and returns the output without the white space around it.
    #[track_caller]
    pub fn ok(self) -> String {
        let Self { command, status, stdout, stderr } = self;
        assert!(status == 0, "{command} ended with {status}:\n{stdout}{stderr}");
        stdout.trim().to_owned()
    }

    /// Asserts failure, and returns the message.
    #[track_caller]
    pub fn fails(self) -> String {
        let Self { command, status, stdout, stderr } = self;
        assert!(status != 0, "{command} succeeded, but should not have:\n{stdout}{stderr}");
        if stderr.is_empty() { stdout } else { stderr }.trim().to_owned()
    }
}

/// The `xoar` command, bound to one state folder and one Toolstack.
#[derive(Clone, Debug)]
pub struct Xoar {
    home: PathBuf,
    pub(crate) parts: PathBuf,
    context: Option<String>,
    /// Which host of a pair it is for.
    pub(crate) number: Option<u8>,
    /// It waits for a silent Toolstack as long as a test waits for anything.
    pub(crate) patient: bool,
}

impl Xoar {
    /// The command with its state in `home`, talking to the current context there.
    pub fn new(home: &Path) -> Self {
        Self { home: home.to_owned(), parts: part(""), context: None, number: None, patient: false }
    }

    /// The same host through the Toolstack `name`, with that Toolstack's credentials.
    pub fn toolstack(&self, name: &str) -> Self {
        Self { context: Some(self.context_of(name)), ..self.clone() }
    }

    /// The command for one host of a pair.
    pub(crate) fn member(&self, number: u8) -> Self {
        Self { number: Some(number), ..self.clone() }.toolstack("toolstack")
    }

    /// The context that it uses, unless that is the current one.
    pub fn context(&self) -> Option<&str> {
        self.context.as_deref()
    }

    /// The context of a Toolstack. In a pair, `toolstack` stands for the host's.
    pub fn context_of(&self, toolstack: &str) -> String {
        match (self.number, toolstack) {
            (None, _) => format!("lab-{toolstack}"),
            (Some(number), "toolstack") => format!("lab-{number}"),
            (Some(number), _) => format!("lab-{number}-{toolstack}"),
        }
    }

    /// The host's place in the lab, for QEMU's monitor and the cables.
    pub fn lab(&self) -> Lab {
        let [first, second] = Lab::new(&self.home).hosts();
        if self.number == Some(2) { second } else { first }
    }

    /// `XOAR_HOME`: the lab's state, the logs, and room for a test's own files.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// The path of a file in [`Self::home`], as a command takes it.
    pub fn path(&self, name: &str) -> String {
        self.home.join(name).display().to_string()
    }

    /// Writes a file into [`Self::home`], and returns its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        std::fs::write(&path, content).expect("writing a test's file");
        path
    }

    /// The command, not yet started.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(part("bin/xoar"));
        command.args(arguments).current_dir(crate::repository(""));
        command.env("XOAR_HOME", &self.home).env("XOAR_PARTS", &self.parts);
        if self.patient {
            command.env("XOAR_PATIENCE", DEADLINE.as_secs().to_string());
        }
        match &self.context {
            Some(context) => command.env("XOAR_CONTEXT", context),
            None => command.env_remove("XOAR_CONTEXT"),
        };
        command
    }

    /// Runs `xoar ARGUMENTS` in the repository's root.
    #[track_caller]
    pub fn xoar(&self, arguments: &[&str]) -> Output {
        Output::of(&mut self.command(arguments), b"")
    }

    /// Runs `xoar --json ARGUMENTS`, which must succeed.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        let text = self.xoar(&[&["--json"], arguments].concat()).ok();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in: {text}"))
    }

    /// The names in `xoar list`.
    #[track_caller]
    pub fn guest_names(&self) -> Vec<String> {
        let list = self.json(&["list"]);
        let guests = list.as_array().expect("an array").iter();
        guests.map(|guest| guest["name"].as_str().expect("a name").to_owned()).collect()
    }

    /// The entry of a service VM in `xoar list --services`.
    #[track_caller]
    pub fn service(&self, name: &str) -> Value {
        let list = self.json(&["list", "--services"]);
        let found = list.as_array().expect("an array").iter().find(|vm| vm["name"] == name);
        found.unwrap_or_else(|| panic!("no service VM {name} in {list}")).clone()
    }

    /// How often Xen has rolled a service VM back.
    #[track_caller]
    pub fn restarts(&self, name: &str) -> u64 {
        self.service(name)["restarts"].as_u64().expect("a count")
    }
}
