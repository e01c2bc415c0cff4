//! What the control plane keeps for each user and each job.

use crate::settings::Settings;
use crate::telemetry::JobKey;
use crate::transfer::Throttle;
use dpucoll_common::auth::Key;
use dpucoll_common::{Result, ensure, lock};
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

/// Values that last for as long as somebody holds them.
struct Shared<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K: Eq + Hash, V> Shared<K, V> {
    fn get(&self, key: K, new: impl FnOnce() -> V) -> Arc<V> {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, value| value.strong_count() > 0);
        }
        let entry = all.entry(key).or_default();
        let value = entry.upgrade().unwrap_or_else(|| Arc::new(new()));
        *entry = Arc::downgrade(&value);
        value
    }
}

pub struct Tenants {
    sessions: Shared<u32, ()>,
    jobs: Shared<JobKey, ()>,
    throttles: Shared<u32, Throttle>,
    /// With whether every agent has the same.
    root_key: (Key, bool),
}

impl Tenants {
    pub fn new(settings: &Settings) -> Result<Self> {
        let shared = settings
            .fabric
            .secret
            .as_ref()
            .map(|secret| Key::default().derive("users", secret.0.as_bytes()));
        let root_key = (shared.unwrap_or(Key::random()?), shared.is_some());
        let (sessions, jobs, throttles) = Default::default();
        Ok(Self {
            sessions: Shared(sessions),
            jobs: Shared(jobs),
            throttles: Shared(throttles),
            root_key,
        })
    }

    /// A local session counts for as long as the result is kept.
    pub fn admit(&self, user: u32, most: usize) -> Result<Arc<()>> {
        let sessions = self.sessions.get(user, || ());
        ensure!(
            Arc::strong_count(&sessions) <= most,
            LimitReached,
            "user {user} has {most} sessions (limits.sessions_per_user)"
        );
        Ok(sessions)
    }

    /// The job is among `jobs` for as long as the result is kept.
    pub fn note(&self, job: JobKey) -> Arc<()> {
        self.jobs.get(job, || ())
    }

    pub fn jobs(&self) -> Vec<JobKey> {
        lock(&self.jobs.0)
            .iter()
            .filter(|(_, held)| held.strong_count() > 0)
            .map(|(job, _)| *job)
            .collect()
    }

    pub fn throttle(&self, user: u32, rate: f64) -> Arc<Throttle> {
        self.throttles.get(user, || Throttle::new(rate, Instant::now()))
    }

    pub fn key_of(&self, user: u32) -> (Key, bool) {
        (self.root_key.0.derive("user", &user.to_le_bytes()), self.root_key.1)
    }
}
