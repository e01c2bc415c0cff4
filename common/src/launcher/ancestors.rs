//! The environments that this process and its ancestors started with. A launcher's own lacks the
//! variables that it sets, which shows where it stands among them.

use std::os::unix::ffi::OsStrExt;

/// No real chain of launchers and shells is this long.
const MAX_ANCESTORS: usize = 32;

pub struct Ancestor {
    pub pid: i32,
    /// Empty for another user's process.
    environment: Vec<u8>,
}

/// This process first.
pub fn ancestors() -> Vec<Ancestor> {
    let parent = |pid: &i32| {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let fields = String::from_utf8_lossy(&stat).rsplit_once(')')?.1.to_owned();
        fields.split_whitespace().nth(1)?.parse().ok().filter(|parent| *parent > 0)
    };
    // As /proc numbers it, which may be in another PID namespace's way.
    let own = std::fs::read_link("/proc/self").ok().and_then(|pid| pid.to_str()?.parse().ok());
    let read = |pid| Ancestor {
        pid,
        environment: std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default(),
    };
    std::iter::successors(own, parent).take(MAX_ANCESTORS).map(read).collect()
}

impl Ancestor {
    /// Whether it started with the value that this process has now, if it has one.
    pub fn had(&self, name: &str) -> bool {
        std::env::var_os(name).is_none_or(|value| {
            let entry = [name.as_bytes(), b"=", value.as_bytes()].concat();
            self.environment.split(|byte| *byte == 0).any(|held| held == entry)
        })
    }
}
