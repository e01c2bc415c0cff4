//! `dpucoll tune`. The race itself is in the MPI layer, so this loads that and the user's MPI.
#![allow(unsafe_code)]

use crate::launch::{self, preload};
use anyhow::{Context, Result, bail};
use dpucoll_common::launcher::{Placement, variable};
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const OPEN_MPI: &[&str] = &["libmpi.so.40"];
const OTHERS: &[&str] =
    &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi_abi.so.1", "libmpi.so.40"];
/// Set once the layers are loaded.
const AS_RANK: &str = "DPUCOLL_TUNE_RANK";

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the table goes [default: DPUCOLL_MPI_TABLE, or ~/.config/dpucoll/mpi-table.toml]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The MPI library that your programs use [default: the launcher's]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
}

pub fn main(Arguments { output, library }: Arguments) -> Result<ExitCode> {
    let placement = Placement::from_environment()?
        .context("run it under your launcher, as in `mpirun -n 4 dpucoll tune`")?;
    let candidates = library.map_or_else(|| launchers_libraries(&placement), |file| vec![file]);
    if variable(AS_RANK).is_none() {
        let mut again =
            Command::new(std::env::current_exe().context("cannot find this program's file")?);
        again.args(std::env::args_os().skip(1)).envs(preload::variables()?);
        again.envs([(AS_RANK, "1"), ("DPUCOLL_MPI_OFFLOAD", "auto"), ("DPUCOLL_MPI_REPORT", "0")]);
        again.envs(output.map(|file| ("DPUCOLL_MPI_TABLE", file)));
        // An MPI that brings its own libibverbs cannot use the one that this program would load.
        let folder = candidates.first().and_then(|file| file.parent()).map(Path::to_owned);
        let present = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = folder.into_iter().chain(std::env::split_paths(&present));
        let folders = folders.filter(|folder| !folder.as_os_str().is_empty());
        again.envs(std::env::join_paths(folders).map(|folders| ("LD_LIBRARY_PATH", folders)));
        return launch::become_rank(again);
    }
    let causes: Vec<_> = candidates.iter().map_while(|file| load(file).err()).collect();
    if causes.len() == candidates.len() {
        bail!("cannot load your MPI; name its library with --library: {}", causes.join("; "));
    }
    // SAFETY: the layer defines the symbol as such a function.
    let tune = unsafe {
        let tune = libc::dlsym(libc::RTLD_DEFAULT, c"dpucoll_mpi_tune".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn() -> i32>>(tune)
    };
    Ok(ExitCode::from(tune.context("the MPI layer is of an older release")?() as u8))
}

/// The one beside the launcher's own program, or else those that the loader may find.
fn launchers_libraries(placement: &Placement) -> Vec<PathBuf> {
    let names = if variable("OMPI_COMM_WORLD_RANK").is_some() { OPEN_MPI } else { OTHERS };
    let program =
        placement.starter.and_then(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
    let beside = program
        .iter()
        .flat_map(|program| ["../lib", "../lib64"].map(|folder| program.with_file_name(folder)));
    let mut files = beside.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    files
        .find(|file| file.exists())
        .map_or_else(|| names.iter().map(PathBuf::from).collect(), |file| vec![file])
}

fn load(file: &Path) -> Result<(), String> {
    let file = CString::new(file.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: loading the user's MPI runs its constructors, as any program of theirs would. After a
    // failure, `dlerror` gives a string.
    unsafe {
        match libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
            true => Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into()),
            false => Ok(()),
        }
    }
}
