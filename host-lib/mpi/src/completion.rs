//! MPI's wait and test calls, on any mix of our requests and its own.

use crate::abi::{ABI, Code, SUCCESS, Word, load, out, store};
use crate::requests::{self, Entry, any_active};
use std::sync::Arc;

/// Where a call says which requests it completed.
#[derive(Clone, Copy)]
enum Outcome {
    One,
    Any { index: Word },
    All { statuses: Word },
    Some { count: Word, indices: Word, statuses: Word },
}

/// An array of requests, and its length as a C `int`.
#[derive(Clone, Copy)]
struct Requests(Word, Word);

type Ours = [(usize, Arc<Entry>)];

impl Requests {
    fn len(self) -> usize {
        (self.1 as i32).max(0) as usize
    }

    /// Whether one of the host MPI's own has yet to finish.
    fn awaits_host(self, ours: &Ours) -> bool {
        let is_pending = |index| {
            let mut is_done = 0i32;
            host!(
                "Request_get_status",
                ABI.handle_at(self.0, index),
                out(&mut is_done),
                ABI.no_status
            ) == SUCCESS
                && is_done == 0
        };
        (0..self.len())
            .filter(|index| ours.binary_search_by_key(index, |own| own.0).is_err())
            .any(is_pending)
    }

    /// `test` is the host MPI's test call, which sets the flag that it is given.
    fn wait(
        self,
        outcome: Outcome,
        host: impl FnOnce() -> Code,
        test: impl Fn(Word) -> Code,
    ) -> Code {
        if !any_active() {
            return host();
        }
        let (ours, mut backoff) = (requests::among(self.0, self.len()), None);
        while let Some((_, running)) =
            ours.iter().filter(|(_, entry)| entry.advance()).min_by_key(|own| own.0)
        {
            let mut flag = 0i32;
            let code = test(out(&mut flag));
            if code != SUCCESS || outcome.has_come(out(&mut flag)) {
                return self.report(code, outcome, &ours);
            }
            // The host MPI's own requests move only while it is polled, so they get no pause.
            if self.awaits_host(&ours) {
                std::thread::yield_now()
            } else {
                running.sleep(&mut backoff)
            }
        }
        self.report(host(), outcome, &ours)
    }

    fn test(self, outcome: Outcome, flag: Word, host: impl FnOnce() -> Code) -> Code {
        if !any_active() {
            return host();
        }
        let ours = requests::among(self.0, self.len());
        ours.iter().for_each(|(_, entry)| _ = entry.advance());
        match host() {
            SUCCESS if outcome.has_come(flag) => self.report(SUCCESS, outcome, &ours),
            code => code,
        }
    }

    /// Adds the errors of those of our requests that the call completed.
    fn report(self, mut code: Code, outcome: Outcome, ours: &Ours) -> Code {
        for (index, entry) in ours {
            let is_it = |array, position| load::<i32>(array, position) as usize == *index;
            let (position, statuses) = match outcome {
                Outcome::One => (Some(0), None),
                Outcome::Any { index } => (is_it(index, 0).then_some(0), None),
                Outcome::All { statuses } => (Some(*index), Some((statuses, self.len()))),
                Outcome::Some { count, indices, statuses } => {
                    let count = load::<i32>(count, 0).max(0) as usize;
                    ((0..count).find(|position| is_it(indices, *position)), Some((statuses, count)))
                }
            };
            let Some((position, error)) =
                position.and_then(|position| Some((position, entry.report()?)))
            else {
                continue;
            };
            if let Some((statuses, count)) =
                statuses.filter(|(statuses, _)| *statuses != ABI.no_status)
            {
                let (stride, field) = ABI.status_layout;
                (0..count)
                    .filter(|_| code == SUCCESS)
                    .for_each(|other| store(statuses, other * stride + field, SUCCESS));
                store(statuses, position * stride + field, error);
            }
            code = if statuses.is_some() { ABI.error_in_status } else { error };
        }
        code
    }
}

impl Outcome {
    fn has_come(self, flag: Word) -> bool {
        load::<i32>(if let Self::Some { count, .. } = self { count } else { flag }, 0) != 0
    }
}

wrap!("Wait", (request, status), |host| {
    Requests(request, 1).wait(Outcome::One, host, |flag| host!("Test", request, flag, status))
});
wrap!("Waitany", (n, array, index, status), |host| {
    Requests(array, n)
        .wait(Outcome::Any { index }, host, |flag| host!("Testany", n, array, index, flag, status))
});
wrap!("Waitall", (n, array, statuses), |host| {
    Requests(array, n)
        .wait(Outcome::All { statuses }, host, |flag| host!("Testall", n, array, flag, statuses))
});
wrap!("Waitsome", (n, array, count, indices, statuses), |host| {
    let test = |_| host!("Testsome", n, array, count, indices, statuses);
    Requests(array, n).wait(Outcome::Some { count, indices, statuses }, host, test)
});
wrap!("Test", (request, flag, status), |host| Requests(request, 1).test(Outcome::One, flag, host));
wrap!("Testany", (n, array, index, flag, status), |host| Requests(array, n).test(
    Outcome::Any { index },
    flag,
    host
));
wrap!("Testall", (n, array, flag, statuses), |host| Requests(array, n).test(
    Outcome::All { statuses },
    flag,
    host
));
wrap!("Testsome", (n, array, count, indices, statuses), |host| {
    Requests(array, n).test(Outcome::Some { count, indices, statuses }, 0, host)
});

/// For the calls that look at requests without completing them.
fn peek(requests: Requests, host: impl FnOnce() -> Code) -> Code {
    if any_active() {
        requests::among(requests.0, requests.len())
            .iter()
            .for_each(|(_, entry)| _ = entry.advance());
    }
    host()
}

wrap!("Request_get_status", (request, flag, status), |host| peek(
    Requests(out(&mut { request }), 1),
    host
));
wrap!("Request_get_status_any", (n, array, index, flag, status), |host| peek(
    Requests(array, n),
    host
));
wrap!("Request_get_status_all", (n, array, flag, statuses), |host| peek(Requests(array, n), host));
wrap!("Request_get_status_some", (n, array, count, indices, statuses), |host| peek(
    Requests(array, n),
    host
));
