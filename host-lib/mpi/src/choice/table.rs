//! The sizes at which `auto` offloads each collective, by layout, as `dpucoll tune` or the user has written them.

use crate::call::{Name, Reason};
use crate::job::communicators::Layout;
use dpucoll::{ErrorKind, Result};
use dpucoll_common::error::Context;
use dpucoll_common::launcher::variable;
use dpucoll_common::{ensure, error};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const SYSTEM_FILE: &str = "/etc/dpucoll/mpi-table.toml";

/// By `dpucoll tune`, so it need not exist yet.
pub static IS_BEING_MADE: AtomicBool = AtomicBool::new(false);

/// Bytes in the larger buffer, written as `256KiB..` or, with its end left out, `1MiB..64MiB`.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sizes {
    pub from: u64,
    pub until: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub nodes: u32,
    pub ranks_per_node: u32,
    #[serde(default)]
    pub blocking: BTreeMap<Name, Sizes>,
    /// Persistent calls too.
    #[serde(default)]
    pub nonblocking: BTreeMap<Name, Sizes>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    version: u32,
    #[serde(default, rename = "layout")]
    rows: Vec<Row>,
}

impl Sizes {
    pub const ALL: Self = Self { from: 0, until: None };

    pub fn check(self, bytes: u64) -> Result<(), Reason> {
        match bytes {
            _ if bytes < self.from => Err(Reason::Small),
            _ if self.until.is_some_and(|until| bytes >= until) => Err(Reason::NoGain),
            _ => Ok(()),
        }
    }
}

impl Table {
    pub fn empty() -> Self {
        Self { version: VERSION, rows: Vec::new() }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let table: Self = toml::from_str(text)
            .or_fail(ErrorKind::InvalidArgument, "it is not a table from `dpucoll tune`")?;
        ensure!(
            table.version == VERSION,
            InvalidArgument,
            "it is of version {}, and this release reads {VERSION}",
            table.version
        );
        Ok(table)
    }

    /// The nearest row that is for one node or several, as the layout is, and for as many ranks on each or more.
    pub fn row(&self, layout: Layout) -> Option<&Row> {
        let fits = |row: &&Row| {
            (row.nodes == 1) == (layout.nodes == 1) && row.ranks_per_node >= layout.ranks_per_node
        };
        self.rows
            .iter()
            .filter(fits)
            .min_by_key(|row| (row.ranks_per_node, row.nodes.abs_diff(layout.nodes)))
    }

    pub fn insert(&mut self, new: Row) {
        self.rows.retain(|row| (row.nodes, row.ranks_per_node) != (new.nodes, new.ranks_per_node));
        self.rows.push(new);
    }
}

/// Where `dpucoll tune` writes.
pub fn own_file() -> Option<PathBuf> {
    let folder = variable("XDG_CONFIG_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".config")));
    variable("DPUCOLL_MPI_TABLE")
        .map(PathBuf::from)
        .or_else(|| Some(folder?.join("dpucoll/mpi-table.toml")))
}

/// The file that a job reads, if there is one.
pub fn file() -> Option<PathBuf> {
    let is_named = variable("DPUCOLL_MPI_TABLE").is_some() && !IS_BEING_MADE.load(Relaxed);
    own_file().into_iter().chain([SYSTEM_FILE.into()]).find(|file| is_named || file.exists())
}

/// The text of a sound table.
pub fn read(file: &Path) -> Result<String> {
    let mut text = String::new();
    let read = std::fs::File::open(file)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
    let context = format!("cannot use the table {}", file.display());
    ensure!(
        read.or_fail(ErrorKind::InvalidArgument, &context)? as u64 <= MAX_FILE_BYTES,
        LimitReached,
        "{context}: it is over 1 MiB"
    );
    Table::parse(&text).map(|_| text).map_err(|error| error.within(context))
}

impl TryFrom<String> for Sizes {
    type Error = dpucoll::Error;

    fn try_from(text: String) -> Result<Self> {
        let size = |part: &str| dpucoll_common::values::parse_size(part).map(|size| size as u64);
        let sizes = text.split_once("..").and_then(|(from, until)| {
            let (from, until) =
                (size(from)?, if until.trim().is_empty() { None } else { Some(size(until)?) });
            until.is_none_or(|until| from < until).then_some(Self { from, until })
        });
        sizes.ok_or_else(|| {
            error!(
                InvalidArgument,
                "expected sizes such as \"256KiB..\" or \"1MiB..64MiB\", found {text:?}"
            )
        })
    }
}

impl From<Sizes> for String {
    fn from(Sizes { from, until }: Sizes) -> Self {
        format!(
            "{}..{}",
            Bytes(from),
            until.map_or(String::new(), |until| Bytes(until).to_string())
        )
    }
}

/// In the largest unit that holds it exactly.
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = if self.0 == 0 { 0 } else { (self.0.trailing_zeros() / 10).min(3) };
        f.pad(&format!("{}{}", self.0 >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize]))
    }
}
