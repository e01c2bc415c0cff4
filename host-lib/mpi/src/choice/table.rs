//! The sizes at which `auto` offloads each collective, by layout, as `dpucoll tune` or the user has written them.

use crate::call::{Name, Reason};
use crate::job::communicators::Layout;
use dpucoll::{ErrorKind, Result};
use dpucoll_common::error::Context;
use dpucoll_common::launcher::variable;
use dpucoll_common::{ensure, error};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const SYSTEM_FILE: &str = "/etc/dpucoll/mpi-table.toml";

/// By `dpucoll tune`, so it need not exist yet.
pub static IS_BEING_MADE: AtomicBool = AtomicBool::new(false);

/// Ranges of bytes in the larger buffer, each with its end left out: `256KiB..` or `0..1KiB, 1MiB..64MiB`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sizes(pub Cow<'static, [Range<u64>]>);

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
    pub const NO_END: u64 = u64::MAX;
    #[expect(clippy::single_range_in_vec_init, reason = "it is a list of one range")]
    pub const ALL: Self = Self(Cow::Borrowed(&[0..Self::NO_END]));

    pub fn check(&self, bytes: u64) -> Result<(), Reason> {
        if self.0.iter().any(|range| range.contains(&bytes)) {
            Ok(())
        } else if self.0.iter().all(|range| bytes < range.start) {
            Err(Reason::Small)
        } else {
            Err(Reason::NoGain)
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
        let range = |part: &str| {
            let (from, until) = part.split_once("..")?;
            let until = if until.trim().is_empty() { Self::NO_END } else { size(until)? };
            Some(size(from)?..until).filter(|range| !range.is_empty())
        };
        let sizes = text.split(',').map(range).collect::<Option<_>>().map(Self);
        sizes.ok_or_else(|| {
            error!(
                InvalidArgument,
                "expected sizes such as \"256KiB..\" or \"1MiB..64MiB\", found {text:?}"
            )
        })
    }
}

impl From<Sizes> for String {
    fn from(sizes: Sizes) -> Self {
        let text = |range: &Range<u64>| match range.end {
            Sizes::NO_END => format!("{}..", Bytes(range.start)),
            end => format!("{}..{}", Bytes(range.start), Bytes(end)),
        };
        sizes.0.iter().map(text).collect::<Vec<_>>().join(", ")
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
