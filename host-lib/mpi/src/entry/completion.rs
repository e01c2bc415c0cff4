//! MPI's start, wait and test calls, on any mix of our requests and its own.

use crate::choice::profile;
use crate::host::{ABI, Code, Handles, Ints, SUCCESS, Word, out};
use crate::run::requests::{Taken, any_active};
use crate::run::waiting;
use std::time::{Duration, Instant};

/// Whether a wait or a test may concern this layer.
#[inline(always)]
fn is_watching() -> bool {
    any_active() || profile::is_on()
}

/// Where a call says which requests it completed.
#[derive(Clone, Copy)]
enum Outcome {
    One,
    Any { index: Ints },
    All { statuses: Ints },
    Some { count: Ints, indices: Ints, statuses: Ints },
}

impl Outcome {
    /// `flag` is `None` for a wait.
    fn has_come(self, flag: Option<i32>) -> bool {
        let flag = if let Self::Some { count, .. } = self { count.get(0) } else { flag };
        flag != Some(0)
    }

    /// If the call completed this request, its place among the statuses.
    fn position(self, request: usize) -> Option<usize> {
        let is_it = |array: Ints, position| array.get(position) == Some(request as i32);
        match self {
            Self::One => Some(0),
            Self::Any { index } => is_it(index, 0).then_some(0),
            Self::All { .. } => Some(request),
            Self::Some { count, indices, .. } => {
                (0..count.get(0)?.max(0) as usize).find(|position| is_it(indices, *position))
            }
        }
    }
}

/// How many `int`s the statuses of so many requests have.
#[inline(always)]
fn status_ints(statuses: Word, requests: Word) -> i32 {
    if statuses == ABI.no_status {
        0
    } else {
        (requests as i32).saturating_mul(ABI.status_layout.0 as i32)
    }
}

#[derive(Clone, Copy)]
struct Requests(Handles);

impl Requests {
    fn len(self) -> usize {
        self.0.len()
    }

    fn handles(self) -> impl Iterator<Item = Word> {
        (0..self.len()).map(move |index| self.0.at(index))
    }

    fn take(self) -> Taken {
        Taken::from(self.0)
    }

    /// Returns the first of ours that is still running.
    fn advance(self, ours: &mut Taken) -> Option<usize> {
        let running = ours.advance();
        if let Some(mut profile) = profile::get() {
            let times =
                ours.0.iter().map(|(index, entry)| (self.0.at(*index), entry.time_on_agent));
            times.for_each(|(request, time)| profile.note_time_on_agent(request, time));
        }
        running
    }

    /// Whether one of the host MPI's own has yet to finish.
    fn awaits_host(self, ours: &Taken) -> bool {
        let is_pending = |(_, request)| {
            let mut is_done = 0i32;
            host!("Request_get_status", request, out(&mut is_done), ABI.no_status) == SUCCESS
                && is_done == 0
        };
        let is_hosts =
            |(index, _): &(usize, Word)| ours.0.binary_search_by_key(index, |own| own.0).is_err();
        self.handles().enumerate().filter(is_hosts).any(is_pending)
    }

    /// Shares the call's time among the collectives that it was for.
    #[inline(always)]
    fn profiled(self, outcome: Outcome, flag: Option<Ints>, call: impl FnOnce() -> Code) -> Code {
        let Some(profile) = profile::get() else { return call() };
        let known: Vec<_> = self
            .handles()
            .enumerate()
            .filter(|(_, request)| profile.is_pending(*request))
            .collect();
        drop(profile);
        if known.is_empty() {
            return profile::time_point_to_point(call);
        }
        let (since, code) = (Instant::now(), call());
        if let Some((mut profile, each)) =
            profile::get().zip(since.elapsed().checked_div(known.len() as u32))
        {
            for (index, request) in known {
                let has_completed = code != SUCCESS
                    || (outcome.has_come(flag.and_then(|flag| flag.get(0)))
                        && outcome.position(index).is_some());
                profile.note_wait(request, each, has_completed);
            }
        }
        code
    }

    /// `test` is the host MPI's test call, which sets the flag that it is given.
    #[inline(always)]
    fn wait(
        self,
        outcome: Outcome,
        host: impl FnOnce() -> Code,
        test: impl Fn(Word) -> Code,
    ) -> Code {
        self.profiled(outcome, None, || {
            if !any_active() {
                return host();
            }
            let mut ours = self.take();
            let code = self.await_ours(&mut ours, outcome, &test).unwrap_or_else(host);
            self.report(code, outcome, &mut ours)
        })
    }

    /// `None` once none of ours is running, if the call has yet to complete.
    fn await_ours(
        self,
        ours: &mut Taken,
        outcome: Outcome,
        test: &dyn Fn(Word) -> Code,
    ) -> Option<Code> {
        let needs_all = matches!(outcome, Outcome::One | Outcome::All { .. });
        let (mut code, mut is_done) = (None, false);
        waiting::until(|patience| {
            while !is_done {
                let Some(running) = self.advance(ours) else { return true };
                if !needs_all {
                    let mut flag = 0i32;
                    code = Some(test(out(&mut flag)))
                        .filter(|code| *code != SUCCESS || outcome.has_come(Some(flag)));
                    is_done = code.is_some();
                }
                // The host MPI's own requests move only while it is polled, so they get no pause.
                if !is_done && self.awaits_host(ours) {
                    std::thread::yield_now();
                } else if !is_done && !ours.0[running].1.wait(patience) {
                    return false;
                }
            }
            true
        });
        code
    }

    #[inline(always)]
    fn test(self, outcome: Outcome, flag: Ints, host: impl FnOnce() -> Code) -> Code {
        self.profiled(outcome, Some(flag), || {
            if !any_active() {
                return host();
            }
            let mut ours = self.take();
            self.advance(&mut ours);
            match host() {
                SUCCESS if outcome.has_come(flag.get(0)) => {
                    self.report(SUCCESS, outcome, &mut ours)
                }
                code => code,
            }
        })
    }

    /// Adds the errors of those of our requests that the call completed.
    fn report(self, mut code: Code, outcome: Outcome, ours: &mut Taken) -> Code {
        let statuses = match outcome {
            Outcome::One | Outcome::Any { .. } => None,
            Outcome::All { statuses } => Some((statuses, self.len())),
            Outcome::Some { count, statuses, .. } => {
                Some((statuses, count.get(0).unwrap_or(0).max(0) as usize))
            }
        };
        for (index, entry) in ours.0.iter_mut().filter(|(_, entry)| entry.has_failed()) {
            let Some((position, error)) =
                outcome.position(*index).and_then(|position| Some((position, entry.report()?)))
            else {
                continue;
            };
            if let Some((statuses, count)) = statuses {
                let (stride, field) = ABI.status_layout;
                (0..count)
                    .filter(|_| code == SUCCESS)
                    .for_each(|other| statuses.set(other * stride + field, SUCCESS));
                statuses.set(position * stride + field, error);
            }
            code = if statuses.is_some() { ABI.error_in_status } else { error };
        }
        code
    }

    /// For the calls that look at requests without completing them.
    fn peek(self, host: impl FnOnce() -> Code) -> Code {
        if any_active() {
            self.advance(&mut self.take());
        }
        host()
    }

    fn start(self, host: impl FnOnce() -> Code) -> Code {
        let (since, code) = (profile::is_on().then(Instant::now), host());
        if code == SUCCESS {
            self.take().0.iter_mut().for_each(|(_, entry)| entry.start());
        }
        if let Some((mut profile, since)) = profile::get().zip(since) {
            let each = since.elapsed().checked_div(self.len() as u32).unwrap_or(Duration::ZERO);
            self.handles().for_each(|request| profile.note_start(request, each));
        }
        code
    }

    fn free(self, host: impl FnOnce() -> Code) -> Code {
        let mut ours = self.take();
        // MPI forbids freeing a collective that is running. Its buffers are in use, so it finishes first.
        waiting::until(|patience| ours.0.iter_mut().all(|(_, entry)| entry.wait(patience)));
        ours.advance();
        ours.0.drain(..).for_each(|(_, mut entry)| _ = entry.report());
        if let Some(mut profile) = profile::get() {
            self.handles().for_each(|request| profile.forget(request));
        }
        host()
    }
}

wrap!("Start", (request), |host, own = Handles[request; 1]| Requests(own).start(host));
wrap!("Startall", (n, array), |host, all = Handles[array; n]| Requests(all).start(host));
wrap!("Request_free", (request), |host, own = Handles[request; 1]| Requests(own).free(host));
wrap!("Wait", (request, status) if is_watching(), |host, own = Handles[request; 1]| {
    Requests(own).wait(Outcome::One, host, |flag| host!("Test", request, flag, status))
});
wrap!("Waitany", (n, array, index, status) if is_watching(), |host, all = Handles[array; n], found = Ints[index; 1]| {
    Requests(all).wait(Outcome::Any { index: found }, host, |flag| host!("Testany", n, array, index, flag, status))
});
wrap!("Waitall", (n, array, list) if is_watching(), |host, all = Handles[array; n], statuses = Ints[list; status_ints(list, n)]| {
    Requests(all).wait(Outcome::All { statuses }, host, |flag| host!("Testall", n, array, flag, list))
});
wrap!("Waitsome", (n, array, number, places, list) if is_watching(),
    |host, all = Handles[array; n], count = Ints[number; 1], indices = Ints[places; n], statuses = Ints[list; status_ints(list, n)]| {
    let test = |_| host!("Testsome", n, array, number, places, list);
    Requests(all).wait(Outcome::Some { count, indices, statuses }, host, test)
});
wrap!("Test", (request, flag, status) if is_watching(), |host, own = Handles[request; 1], done = Ints[flag; 1]| {
    Requests(own).test(Outcome::One, done, host)
});
wrap!("Testany", (n, array, place, flag, status) if is_watching(),
    |host, all = Handles[array; n], index = Ints[place; 1], done = Ints[flag; 1]| {
    Requests(all).test(Outcome::Any { index }, done, host)
});
wrap!("Testall", (n, array, flag, list) if is_watching(),
    |host, all = Handles[array; n], done = Ints[flag; 1], statuses = Ints[list; status_ints(list, n)]| {
    Requests(all).test(Outcome::All { statuses }, done, host)
});
wrap!("Testsome", (n, array, number, places, list) if is_watching(),
    |host, all = Handles[array; n], count = Ints[number; 1], indices = Ints[places; n], statuses = Ints[list; status_ints(list, n)]| {
    Requests(all).test(Outcome::Some { count, indices, statuses }, count, host)
});

wrap!("Request_get_status", (request, flag, status), |host, own = Handles[(&raw const request).expose_provenance(); 1]| {
    Requests(own).peek(host)
});
wrap!("Request_get_status_any", (n, array, index, flag, status), |host, all = Handles[array; n]| Requests(all).peek(host));
wrap!("Request_get_status_all", (n, array, flag, statuses), |host, all = Handles[array; n]| Requests(all).peek(host));
wrap!("Request_get_status_some", (n, array, count, indices, statuses), |host, all = Handles[array; n]| {
    Requests(all).peek(host)
});
