//! Child processes that end with their test.

use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// Far longer than anything should take, even under emulation: it only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(150);

/// A file that `cargo build --workspace` makes.
pub fn built(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is missing: tests/run builds it", path.display());
    path
}

/// A file of the project.
pub fn source(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(5) + started.elapsed() / 20);
    }
}

/// Its test is marked as ignored, so that without root it shows as not run.
#[track_caller]
pub fn require_root() {
    assert!(rustix::process::geteuid().is_root(), "this test needs root");
}

/// Whether the command succeeded, and all that it printed.
pub fn outcome(command: &mut Command) -> (bool, String) {
    let mut process = Process::start(command);
    let text = process.rest();
    (process.wait().success(), text)
}

#[track_caller]
pub fn success(command: &mut Command) -> String {
    let (succeeded, text) = outcome(command);
    assert!(succeeded, "{command:?} failed:\n{text}");
    text
}

#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let (succeeded, text) = outcome(command);
    assert!(!succeeded, "{command:?} succeeded:\n{text}");
    text
}

#[track_caller]
pub fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in:\n{text}");
}

/// The state letter of a process, or `None` once it has gone.
pub fn state_of(pid: u32) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| *state != 'Z')
}

pub struct Process {
    child: Child,
    /// The child, or the process that it wraps.
    pub pid: u32,
    lines: std::sync::Mutex<mpsc::Receiver<String>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            BufReader::new(reader)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self { pid: child.id(), child, lines: lines.into() }
    }

    /// The next line of its output or its errors, or `None` at their end.
    #[track_caller]
    pub fn next_line(&self) -> Option<String> {
        let line = self.lines.lock().unwrap().recv_timeout(PATIENCE);
        assert_ne!(line, Err(mpsc::RecvTimeoutError::Timeout), "process {} hangs", self.pid);
        line.ok()
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.next_line().expect("the process ended without a word")
    }

    pub fn rest(&self) -> String {
        std::iter::from_fn(|| self.next_line()).map(|line| line + "\n").collect()
    }

    pub fn tell(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid as i32).unwrap(), signal).unwrap();
    }

    /// Returns once every thread has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        eventually("it stops", || {
            self.entries("task").into_iter().all(|thread| state_of(thread) == Some('T'))
        });
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn is_stopped(&self) -> bool {
        state_of(self.pid) == Some('T')
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("it exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    pub fn memory(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let memory = std::fs::File::open(format!("/proc/{}/mem", self.pid)).unwrap();
        memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    /// A size in its `/proc` status, such as `RssAnon`, in bytes.
    pub fn size(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    }

    /// The numbers in its `fd` or `task` folder.
    pub fn entries(&self, folder: &str) -> Vec<u32> {
        let entries = std::fs::read_dir(format!("/proc/{}/{folder}", self.pid)).unwrap();
        entries
            .flatten()
            .map(|entry| entry.file_name().to_str().unwrap().parse().unwrap())
            .collect()
    }
}

impl Drop for Process {
    #[expect(
        clippy::print_stderr,
        reason = "the test runner captures only what `eprintln!` writes"
    )]
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking()
            && let Ok(lines) = self.lines.lock()
        {
            let unread: Vec<_> = lines.try_iter().collect();
            let last = &unread[unread.len().saturating_sub(30)..];
            last.iter().for_each(|line| eprintln!("process {}: {line}", self.pid));
        }
    }
}
