//! The environment variables that something reads, so that a misspelt one can be named.

const PREFIX: &str = "DPUCOLL_";
const SECTIONS: [&str; 7] = ["HOST", "FABRIC", "RDMA", "HTTP", "ENGINE", "LIMITS", "LOG"];
/// Beside those of the sections, whose keys the agent checks.
const KNOWN: [&str; 26] = [
    "AGENT",
    "ALGORITHM",
    "CACHE",
    "COPY_BELOW",
    "CUDA",
    "HOST_CONFIG",
    "JOB",
    "JOB_NAME",
    "MPI_OFFLOAD",
    "MPI_REPORT",
    "MPI_TABLE",
    "PERF_RANK",
    "RANK",
    "RENDEZVOUS",
    "ROLE",
    "SERVE_GLOO",
    "SHOW_ALL_JOBS",
    "SINGLE_COPY_FROM",
    "SIZE",
    "STARTER",
    "SUCCESSION",
    "TEAM_ID",
    "TEST_",
    "TLS",
    "TUNE_RANK",
    "WIRE",
];

/// A warning for each that is set and that nothing reads. It shows no value, which may be a secret.
pub fn unread() -> Vec<String> {
    let warning = |(name, _): (std::ffi::OsString, _)| {
        let name = name.to_string_lossy();
        let rest = name.strip_prefix(PREFIX)?;
        let in_section = SECTIONS
            .iter()
            .find_map(|section| Some((section, rest.strip_prefix(section)?.strip_prefix('_')?)));
        let is_known =
            |known: &&str| *known == rest || (known.ends_with('_') && rest.starts_with(known));
        match in_section {
            _ if KNOWN.iter().any(is_known) => None,
            Some((_, key)) if key.starts_with('_') => None,
            Some((section, key)) => Some(format!(
                "nothing reads {}; a setting has two underscores, as in {PREFIX}{section}__{}",
                name.escape_debug(),
                key.escape_debug()
            )),
            None => Some(format!(
                "nothing reads {}; docs/settings.md lists the variables",
                name.escape_debug()
            )),
        }
    };
    std::env::vars_os().filter_map(warning).collect()
}

/// Writes a line to standard error in one piece, so that ranks' lines do not mix. Nobody may be reading.
pub fn complain(line: impl std::fmt::Display) {
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes());
}
