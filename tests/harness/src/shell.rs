//! A shell at the other end of a program's standard input and output, such as a guest's console.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::stream::Stream;
use crate::{DEADLINE, Output};

/// Dropping it ends the program.
pub struct Shell {
    name: String,
    log: PathBuf,
    program: Child,
    output: Stream,
    running: String,
}

impl Shell {
    /// Starts `command` and waits for nothing. All that it prints goes to a log in `logs` too.
    #[track_caller]
    pub fn open(name: &str, command: &mut Command, logs: &Path) -> Self {
        let log = logs.join(format!("{name}.console.log"));
        let file = File::options().create(true).append(true).open(&log).expect("creating a log");
        command.stderr(file.try_clone().expect("sharing a log"));
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut program = spawned.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let output = Stream::new(program.stdout.take().expect("piped"), Some(file));
        Self { name: name.to_owned(), log, program, output, running: String::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Waits until a guest from `tests/guest` has booted.
    #[track_caller]
    pub fn await_guest(&mut self) {
        self.expect("guest: ready");
        // Leave nothing on the console but the commands' output. The quotes tell it from the echo.
        self.type_line("stty -echo; set +m; dmesg -n 1; PS1= PS2=; echo sil''ent");
        self.expect("silent\r\n");
    }

    /// Runs a shell command, with lines of 4,000 bytes at most, and waits for its end.
    #[track_caller]
    pub fn run(&mut self, command: &str) -> Output {
        self.begin(command);
        self.finish()
    }

    /// Starts a command. The test can do other things, and then calls [`Self::finish`].
    #[track_caller]
    pub fn begin(&mut self, command: &str) {
        self.running = format!("'{command}' in {}", self.name);
        let quoted = command.replace('\'', r"'\''");
        self.type_line(&format!(r#"command eval '{quoted}' </dev/null; echo "@@status $? @@""#));
    }

    /// Waits for the command that was begun.
    #[track_caller]
    pub fn finish(&mut self) -> Output {
        self.finish_within(DEADLINE)
    }

    /// Waits for a command that may outlast [`DEADLINE`].
    #[track_caller]
    pub fn finish_within(&mut self, limit: Duration) -> Output {
        let stdout = self.expect_within("@@status ", limit);
        let status = self.expect(" @@").parse().expect("an exit status");
        self.expect("\n");
        Output { command: std::mem::take(&mut self.running), status, stdout, stderr: String::new() }
    }

    /// Types a line.
    #[track_caller]
    pub fn type_line(&mut self, line: &str) {
        let input = self.program.stdin.as_mut().expect("piped");
        input.write_all(format!("{line}\n").as_bytes()).expect("the console has closed");
    }

    /// Waits for `text`, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        self.expect_within(text, DEADLINE)
    }

    #[track_caller]
    fn expect_within(&mut self, text: &str, limit: Duration) -> String {
        match self.output.until(text, Instant::now() + limit) {
            Ok(before) => before,
            Err(why) => panic!(
                "{} never printed {text:?} ({}); {why}\nThe log is {}",
                self.name,
                self.running,
                self.log.display()
            ),
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.program.kill();
        let _ = self.program.wait();
    }
}
