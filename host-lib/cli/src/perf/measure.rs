//! How `perf` times an operation. `tests/peers/probe.c` times MPI in the same way.

use super::Arguments;
use super::case::Case;
use anyhow::Result;
use dpucoll::{Collective, Op, Session, Team};
use dpucoll_common::auth::Key;
use rustix::time::{ClockId, clock_gettime};
use std::collections::HashMap;
use std::hint::black_box;
use std::time::{Duration, Instant};

const WARM_UP: u32 = 3;

pub struct Figures {
    pub bytes: u64,
    pub algorithm: String,
    /// Posting and waiting, back to back.
    pub time_us: f64,
    pub host_cpu_us: f64,
    /// With the two barriers around each operation.
    pub agent_cpu_us: f64,
    /// Time inside the two calls when the rank sleeps for `time_us` between them.
    pub exposed_us: f64,
    pub total_us: Option<f64>,
    pub wrong: u64,
}

#[derive(Clone, Copy)]
enum Meanwhile {
    Nothing,
    Sleep(Duration),
    Compute(u64),
}

pub struct Bench {
    session: Session,
    pub team: Team,
    /// For the barriers and the statistics.
    control: Team,
}

struct Runs<'a> {
    bench: &'a Bench,
    case: Case,
    round: u64,
    wrong: u64,
}

fn cpu_us() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

impl Bench {
    pub fn new(session: Session, timeout: Option<Duration>) -> Result<Self> {
        let team = session.world()?;
        team.set_timeout(timeout);
        Ok(Self { control: team.duplicate()?, session, team })
    }

    fn case(&self, arguments: &Arguments, count: u64) -> Result<Case> {
        Case::new(&self.session, &self.team, arguments, count)
    }

    /// Runs each size once, and returns how many elements were wrong on all ranks.
    pub fn check(&self, arguments: &Arguments) -> Result<u64> {
        let mut wrong = [0];
        for count in arguments.workload.counts(self.team.size()) {
            let mut case = self.case(arguments, count)?;
            case.fill(count)?;
            case.run(&self.team, || ())?;
            wrong[0] += case.count_wrong(count)?;
        }
        self.control.run(Collective::allreduce(Op::Sum), &mut wrong)?;
        Ok(wrong[0])
    }

    pub fn measure(&self, arguments: &Arguments, count: u64) -> Result<Figures> {
        let case = self.case(arguments, count)?;
        let bytes = case.bytes;
        let iterations =
            arguments.iterations.unwrap_or(((256 << 20) / bytes.max(1)).clamp(9, 201) as u32);
        let mut runs = Runs { bench: self, case, round: 0, wrong: 0 };
        runs.medians(WARM_UP.min(iterations), Meanwhile::Nothing)?;
        let before = crate::inspect::own_agent()?;
        let [time_us, host_cpu_us] = runs.medians(iterations, Meanwhile::Nothing)?;
        let agent_seconds = self.sum_over_agents(
            &before.address,
            crate::inspect::own_agent()?.cpu_seconds - before.cpu_seconds,
        )?;
        let [exposed_us, _] =
            runs.medians(iterations, Meanwhile::Sleep(Duration::from_secs_f64(time_us / 1e6)))?;
        let total = arguments
            .compute
            .map(|steps| runs.medians(iterations, Meanwhile::Compute(steps)))
            .transpose()?;
        self.control.run(Collective::allreduce(Op::Sum), std::slice::from_mut(&mut runs.wrong))?;
        Ok(Figures {
            bytes,
            algorithm: self.team.last_algorithm()?,
            time_us,
            host_cpu_us,
            agent_cpu_us: agent_seconds * 1e6 / f64::from(iterations),
            exposed_us,
            total_us: total.map(|[total, _]| total),
            wrong: runs.wrong,
        })
    }

    /// Counts each agent once, though several ranks report it.
    fn sum_over_agents(&self, agent: &str, seconds: f64) -> Result<f64> {
        let [name, _]: [u64; 2] = bytemuck::cast(Key::default().derive(agent, &[]));
        let mut all = vec![0; 2 * self.team.size() as usize];
        self.control.run(Collective::allgather(), (&[name, seconds.to_bits()], &mut all))?;
        Ok(all
            .chunks(2)
            .map(|pair| (pair[0], f64::from_bits(pair[1])))
            .collect::<HashMap<_, _>>()
            .values()
            .sum())
    }
}

impl Runs<'_> {
    /// The medians of the slowest rank's time and CPU time.
    fn medians(&mut self, iterations: u32, meanwhile: Meanwhile) -> Result<[f64; 2]> {
        let samples = (0..iterations).map(|_| self.once(meanwhile)).collect::<Result<Vec<_>>>()?;
        let mut slowest = samples.concat();
        self.bench.control.run(Collective::allreduce(Op::Max), &mut slowest)?;
        Ok([0, 1].map(|figure| {
            let mut values: Vec<f64> = slowest.iter().copied().skip(figure).step_by(2).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        }))
    }

    fn once(&mut self, meanwhile: Meanwhile) -> Result<[f64; 2]> {
        let Bench { team, control, .. } = self.bench;
        self.round += 1;
        self.case.fill(self.round)?;
        control.run(Collective::barrier(), ())?;

        let (cpu, start, mut away) = (cpu_us(), Instant::now(), Duration::ZERO);
        self.case.run(team, || match meanwhile {
            Meanwhile::Nothing => {}
            Meanwhile::Sleep(time) => {
                let left = Instant::now();
                std::thread::sleep(time);
                away = left.elapsed();
            }
            Meanwhile::Compute(steps) => {
                _ = black_box((0..steps).fold(black_box(1u64), |x, _| {
                    (x ^ x >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15)
                }))
            }
        })?;
        let sample = [(start.elapsed() - away).as_secs_f64() * 1e6, cpu_us() - cpu];

        // Ranks that finish early stay off the cores until the others have.
        control.run(Collective::barrier(), ())?;
        self.wrong += self.case.count_wrong(self.round)?;
        Ok(sample)
    }
}
