//! What an agent is told of the job that this process is in, for its accounts.

use dpucoll_common::auth::Key;
use dpucoll_common::launcher::{Placement, variable};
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
        let program = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
        program.file_name().unwrap_or_default().to_string_lossy().into()
    };
    let mut name =
        variable("DPUCOLL_JOB_NAME").or(variable("SLURM_JOB_NAME")).unwrap_or_else(program);
    name.truncate(name.floor_char_boundary(100));
    variable("SLURM_JOB_ID").map_or(name.clone(), |id| format!("{name} (Slurm {id:.12})"))
}
