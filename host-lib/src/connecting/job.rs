//! What an agent is told of the job that this process is in, for its accounts.

use dpucoll_common::auth::Key;
use dpucoll_common::launcher::{Placement, variable};
use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;

/// A token cannot be worked out from it.
pub static KEY: LazyLock<Option<Key>> = LazyLock::new(|| match Placement::from_environment() {
    Ok(Some(placement)) => {
        let team = variable("DPUCOLL_TEAM_ID").unwrap_or_default();
        Some(placement.job.on_this_machine().derive("account", team.as_bytes()))
    }
    _ => Key::random().ok(),
});

pub fn name() -> String {
    let program = || {
        let file_name =
            |path: OsString| Some(Path::new(&path).file_name()?.to_string_lossy().into_owned());
        let mut words = std::env::args_os().filter_map(file_name);
        let program = words.next().unwrap_or_default();
        let script = words.find(|word| program.starts_with("python") && word.ends_with(".py"));
        script.unwrap_or(program)
    };
    let mut name =
        variable("DPUCOLL_JOB_NAME").or(variable("SLURM_JOB_NAME")).unwrap_or_else(program);
    name.truncate(name.floor_char_boundary(100));
    variable("SLURM_JOB_ID").map_or(name.clone(), |id| format!("{name} (Slurm {id:.12})"))
}

/// This process's rank in its job, if a launcher has said.
pub fn rank() -> Option<u32> {
    Some(Placement::from_environment().ok()??.rank)
}
