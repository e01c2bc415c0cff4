//! Wakes tasks that await the node engine, in which nothing rings a bell for them. Its thread ends when none does.

use crate::connecting::fork::Owner;
use dpucoll_common::lock;
use std::sync::{Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

const LINGER: Duration = Duration::from_secs(1);

struct Due {
    /// The process in which the thread runs.
    thread: Option<Owner>,
    tasks: Vec<(Instant, Waker)>,
}

static DUE: Mutex<Due> = Mutex::new(Due { thread: None, tasks: Vec::new() });
static NEWS: Condvar = Condvar::new();

pub fn wake_after(time: Duration, waker: &Waker) {
    let mut due = lock(&DUE);
    if !due.thread.is_some_and(Owner::is_this_process) {
        if std::thread::Builder::new().name("dpucoll-timer".into()).spawn(run).is_err() {
            // With no thread to be had, the task polls instead.
            return waker.wake_by_ref();
        }
        due.thread = Some(Owner::this_process());
    }
    due.tasks.push((Instant::now() + time, waker.clone()));
    NEWS.notify_one();
}

fn run() {
    loop {
        let due = lock(&DUE);
        let next =
            due.tasks.iter().map(|(at, _)| at.saturating_duration_since(Instant::now())).min();
        let (mut due, _) =
            NEWS.wait_timeout(due, next.unwrap_or(LINGER)).unwrap_or_else(PoisonError::into_inner);
        if due.tasks.is_empty() {
            due.thread = None;
            return;
        }
        let woken: Vec<_> = due.tasks.extract_if(.., |(at, _)| *at <= Instant::now()).collect();
        drop(due);
        woken.into_iter().for_each(|(_, waker)| waker.wake());
    }
}
