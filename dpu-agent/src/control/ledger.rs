//! The metrics of all the agents that have had these sockets, so that no counter goes back at an upgrade.
//!
//! It is a memory file, which each agent leaves to its successor. An elder keeps its own entry up to date.

use crate::telemetry::Exposition;
use dpucoll_common::auth::Key;
use dpucoll_common::lock;
use rustix::fs::{FlockOperation, MemfdFlags, fcntl_lock, memfd_create};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

/// The gauges of an elder that has been silent for so long count no more: it has been killed.
const STALE_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Entries {
    ended: Exposition,
    elders: Vec<(Key, SystemTime, Exposition)>,
}

pub struct Ledger {
    file: File,
    own: Key,
    /// As they were last read.
    entries: Mutex<Entries>,
}

impl Ledger {
    pub fn new(inherited: Option<OwnedFd>) -> anyhow::Result<Self> {
        let file =
            inherited.map_or_else(|| memfd_create("dpucoll-ledger", MemfdFlags::CLOEXEC), Ok)?;
        let ledger = Self { file: file.into(), own: Key::random()?, entries: Mutex::default() };
        ledger.others();
        Ok(ledger)
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// It fails at once while another agent has the file, since that one may be stopped. `change` says if it has.
    fn update(&self, change: impl FnOnce(&mut Entries) -> bool) -> io::Result<()> {
        let mut entries = lock(&self.entries);
        fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive)?;
        let rewrite = || {
            let mut text = vec![0; self.file.metadata()?.len() as usize];
            self.file.read_exact_at(&mut text, 0)?;
            *entries = serde_json::from_slice(&text).unwrap_or_default();
            if change(&mut entries) {
                text = serde_json::to_vec(&*entries)?;
                self.file.write_all_at(&text, 0)?;
                self.file.set_len(text.len() as u64)?;
            }
            Ok(())
        };
        let outcome = rewrite();
        fcntl_lock(&self.file, FlockOperation::Unlock)?;
        outcome
    }

    /// All but this agent's own.
    pub fn others(&self) -> Exposition {
        let _ = self.update(|_| false);
        let Entries { mut ended, elders } = lock(&self.entries).clone();
        for (_, written, metrics) in elders.into_iter().filter(|(key, ..)| *key != self.own) {
            let is_stale = written.elapsed().is_ok_and(|age| age > STALE_AFTER);
            ended.add(if is_stale { metrics.without_gauges() } else { metrics });
        }
        ended
    }

    /// `is_last` for an agent that is about to exit.
    pub async fn write(&self, metrics: Exposition, is_last: bool) {
        let change = |entries: &mut Entries| {
            entries.elders.retain(|(key, ..)| *key != self.own);
            match is_last {
                true => entries.ended.add(metrics.clone().without_gauges()),
                false => entries.elders.push((self.own, SystemTime::now(), metrics.clone())),
            }
            true
        };
        for _ in 0..100 {
            if !self.update(change).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
