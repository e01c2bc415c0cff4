//! `test-rank SCENARIO ...`: a rank in a process of its own, for tests that stop or kill one.

#![allow(unsafe_code)]

use dpucoll::{Collective, Op, Result, Session};
use dpucoll_tests::case::{Case, Memory, collectives, frozen_cases};
use dpucoll_tests::cluster::Rank;
use rustix::process::{Signal, getpid, kill_process};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static COUNTING: Counting = Counting;
struct Counting;

// SAFETY: it passes every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn await_word() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

/// Prints where its outputs lie, posts when it is told to, and stops itself.
fn freeze(rank: &Rank, what: &str, memory: Memory) -> Result<()> {
    let cases = frozen_cases(what, rank.team.size() as usize, memory);
    let parts: Vec<_> =
        cases.iter().map(|case| case.prepare(&rank.session, rank.team.rank() as usize)).collect();
    let outputs: Vec<_> =
        parts.iter().map(|part| [part.output().as_ptr().addr(), part.output().len()]).collect();
    println!("{outputs:?}");
    await_word();
    let requests: Vec<_> = parts.iter().map(|part| part.post(rank)).collect();
    kill_process(getpid(), Signal::STOP).unwrap();
    requests.into_iter().try_for_each(|request| Ok(request.wait()?))
}

/// Runs checked allreduces until one fails.
fn repeat(Rank { team, .. }: &Rank, len: usize) -> Result<()> {
    for round in 0u64.. {
        let mut values = vec![round; len];
        team.run(Collective::allreduce(Op::Sum), &mut values)?;
        assert!(values.iter().all(|value| *value == round * u64::from(team.size())));
        if round == 0 {
            println!("running {}", std::process::id());
        }
    }
    Ok(())
}

/// Runs checked allreduces of these lengths by turns, until rank 0's input ends or gives a line. It prints their
/// times, of which the longest is the longest pause.
fn steady(Rank { session, team }: &Rank, lens: &[&str]) -> Result<()> {
    let (mut times, word) =
        (Vec::new(), (team.rank() == 0).then(|| std::thread::spawn(await_word)));
    let mut buffers: Vec<_> =
        lens.iter().map(|len| session.alloc::<u64>(len.parse().unwrap()).unwrap()).collect();
    for round in 0u64.. {
        let values = &mut buffers[round as usize % lens.len()];
        values.fill(round);
        values[0] += u64::from(word.as_ref().is_some_and(|word| word.is_finished()));
        let since = std::time::Instant::now();
        team.run(Collective::allreduce(Op::Sum), &mut *values)?;
        if round >= 2 * lens.len() as u64 {
            times.push(since.elapsed().as_micros());
        }
        let sum = round * u64::from(team.size());
        assert!(
            values[1..].iter().all(|value| *value == sum) && (sum..=sum + 1).contains(&values[0])
        );
        if round == 0 {
            println!("running {}", std::process::id());
        } else if values[0] > sum && !times.is_empty() {
            break;
        }
    }
    times.sort_unstable();
    let [median, p99, longest] =
        [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    println!(
        r#"{{"time_us": {median}, "p99_us": {p99}, "longest_us": {longest}, "count": {}}}"#,
        times.len()
    );
    Ok(())
}

/// Runs seeded collectives of every kind, and checks each against the reference, until one fails.
fn mixed(rank: &Rank, seed: u64) -> Result<()> {
    let (rng, own) = (&mut fastrand::Rng::with_seed(seed), rank.team.rank() as usize);
    for round in 0.. {
        let mut case = || {
            let (kind, count) = (
                rng.choice(collectives().collect::<Vec<_>>()).unwrap(),
                [3, 500, 20_000][rng.usize(..3)],
            );
            Case::random(kind, rank.team.size() as usize, count, rng)
        };
        let cases = [case(), case()];
        let parts = cases.map(|case| case.prepare(&rank.session, own));
        let outcomes = parts.each_ref().map(|part| part.post(rank)).map(|request| request.wait());
        for ((case, part), outcome) in cases.iter().zip(&parts).zip(outcomes) {
            outcome?;
            assert_eq!(case.fault(&case.inputs(), own, part.output()), None);
        }
        if round == 0 {
            println!("running");
        }
    }
    Ok(())
}

/// Prints the most peers that any agent but the team's meeting has after a reduction, and how long the others take
/// to shrink and meet again once the last rank has ended.
fn shrink_once(Rank { team, .. }: Rank) -> Result<()> {
    team.run(Collective::allreduce(Op::Sum), vec![1u8; 65 << 10])?;
    let command = std::env::current_exe().unwrap().with_file_name("dpucoll");
    let status = std::process::Command::new(command).args(["status", "--json"]).output();
    let status: serde_json::Value = serde_json::from_slice(&status.unwrap().stdout).unwrap();
    let mut peers =
        [status["peers"].as_object().unwrap().len() as u64 * u64::from(team.rank() > 0)];
    team.run(Collective::allreduce(Op::Max), &mut peers[..])?;
    // All have the result by then, which an error would take from them.
    std::thread::sleep(std::time::Duration::from_millis(500));
    if team.rank() + 1 == team.size() {
        std::process::exit(0);
    }
    let since = std::time::Instant::now();
    assert!(team.run(Collective::allreduce(Op::Sum), &mut [0u8][..]).is_err());
    let (team, mut count) = (team.shrink()?.team, [1u32]);
    team.run(Collective::allreduce(Op::Sum), &mut count[..])?;
    assert_eq!(count[0], team.size());
    if team.rank() == 0 {
        println!(r#"{{"peers": {}, "time_us": {}}}"#, peers[0], since.elapsed().as_micros());
    }
    Ok(())
}

/// Sums the members' first ranks over and over, shrinking after each failure, and prints each new team.
fn survive(rank: Rank) -> Result<()> {
    let (own, mut members, mut team) =
        (rank.team.rank(), (0..rank.team.size()).collect::<Vec<_>>(), rank.team);
    loop {
        for completed in 0.. {
            let mut values = vec![1u64 << own; [1, 30_000][completed % 2]];
            if team.run(Collective::allreduce(Op::Sum), &mut values).is_err() {
                let shrunk = team.shrink()?;
                assert!((shrunk.completed..=shrunk.completed + 1).contains(&(completed as u64)));
                (members, team) =
                    (shrunk.ranks.iter().map(|old| members[*old as usize]).collect(), shrunk.team);
                println!("{members:?} after {}", shrunk.completed);
                break;
            }
            assert!(
                values
                    .iter()
                    .all(|value| *value == members.iter().map(|member| 1 << member).sum::<u64>())
            );
            if completed == 0 {
                println!("running {members:?}");
            }
        }
    }
}

/// Prints the median time of that many operations in flight, on one team or each on a new one.
fn flood(Rank { team, .. }: &Rank, what: &str, count: usize) -> Result<()> {
    let once = |_| {
        team.run(Collective::barrier(), ())?;
        let since = std::time::Instant::now();
        let post = |_| {
            Ok(if what == "teams" { team.duplicate()? } else { team.clone() }
                .post(Collective::allreduce(Op::Sum), vec![1; 64])?)
        };
        (0..count)
            .map(post)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .try_for_each(|request| request.wait().map(drop))?;
        Ok(since.elapsed().as_micros())
    };
    let mut times = (0..9).map(once).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    println!("{{\"time_us\": {}}}", times[4]);
    Ok(())
}

/// Posts between two marks that strace shows, and prints how many allocations that took.
fn post_quietly(Rank { team, session }: &Rank) -> Result<()> {
    let (buffers, mut requests) = (
        (0..100).map(|index| session.alloc::<f32>(1 + index * 99)).collect::<Result<Vec<_>>>()?,
        Vec::with_capacity(100),
    );
    team.run(Collective::barrier(), ())?;
    let before = ALLOCATIONS.load(Relaxed);
    let _ = rustix::fs::access(c"first-mark", rustix::fs::Access::EXISTS);
    requests.extend(
        buffers.into_iter().map(|buffer| team.post(Collective::allreduce(Op::Sum), buffer)),
    );
    let _ = rustix::fs::access(c"second-mark", rustix::fs::Access::EXISTS);
    println!("{} allocations", ALLOCATIONS.load(Relaxed) - before);
    requests.into_iter().try_for_each(|request| Ok(request?.wait().map(drop)?))
}

/// Forks with an operation in flight: one child tries the session and exits, and one stays.
fn fork(Rank { team, .. }: &Rank) -> Result<()> {
    let request = team.post(Collective::allreduce(Op::Sum), vec![1u32; 100_000])?;
    for stays in [false, true] {
        // SAFETY: this process has one thread.
        match unsafe { libc::fork() } {
            0 if stays => {
                await_word();
                std::process::exit(0)
            }
            0 => return request.wait().map(drop).map_err(Into::into),
            // SAFETY: no status is asked for.
            child if !stays => _ = unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) },
            _ => {}
        }
    }
    println!("forked");
    assert!(request.wait()?.iter().all(|value| *value == team.size()));
    println!("right");
    await_word();
    Ok(())
}

/// Once its team is in the node engine, it makes a blocking allreduce of each length that it is told.
fn in_engine(Rank { team, .. }: &Rank) -> Result<()> {
    dpucoll_tests::cluster::enter_engine(team);
    println!("running");
    for line in std::io::stdin().lines() {
        let mut values = vec![1u32; line.unwrap().parse().unwrap()];
        team.run(Collective::allreduce(Op::Sum), &mut values)?;
        println!("{} {}", team.last_algorithm()?, values.iter().all(|value| *value == team.size()));
    }
    Ok(())
}

/// In a mesh of two columns, it makes an allreduce on each team that it is told.
fn mesh(Rank { team, .. }: &Rank) -> Result<()> {
    let [row, column] =
        [team.rank() / 2, team.rank() % 2].map(|colour| team.split(Some(colour), 0));
    let (row, column) = (row?.unwrap(), column?.unwrap());
    row.rename("row").and(column.rename("column"))?;
    println!("running");
    for line in std::io::stdin().lines() {
        let team = match &line.unwrap()[..] {
            "row" => &row,
            "column" => &column,
            _ => team,
        };
        team.run(Collective::allreduce(Op::Sum), vec![1u32; 1000])?;
        println!("done");
    }
    Ok(())
}

/// Posts a buffer whose pages never arrive.
fn post_absent_pages(Rank { team, .. }: &Rank, bytes: usize) -> Result<()> {
    use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap_anonymous, userfaultfd};
    use std::os::fd::AsRawFd;
    const API: libc::Ioctl = 0xc018_aa3f;
    const REGISTER: libc::Ioctl = 0xc020_aa00;
    // SAFETY: the mapping is new and is never touched here, and each request gets its own structure.
    unsafe {
        let start = mmap_anonymous(
            std::ptr::null_mut(),
            bytes,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE,
        )
        .unwrap();
        let faults = userfaultfd(UserfaultfdFlags::CLOEXEC).unwrap();
        assert_eq!(libc::ioctl(faults.as_raw_fd(), API, &mut [0xaau64, 0, 0]), 0);
        assert_eq!(libc::ioctl(faults.as_raw_fd(), REGISTER, &mut [start.addr(), bytes, 1, 0]), 0);
        let operation =
            dpucoll::raw::Operation::new(Collective::allreduce(Op::Sum), dpucoll::DataType::U8);
        let _request = operation.in_place(start.cast(), bytes).post(team)?;
        println!("running");
        await_word();
    }
    Ok(())
}

fn run(arguments: &[&str]) -> Result<()> {
    let session = Session::connect()?;
    let rank = Rank { team: session.world()?, session };
    match arguments {
        ["freeze", what, "library"] => freeze(&rank, what, Memory::Library),
        ["freeze", what, "heap"] => freeze(&rank, what, Memory::Heap),
        ["mesh"] => mesh(&rank),
        ["absent-pages", bytes] => post_absent_pages(&rank, bytes.parse().unwrap()),
        ["fork"] => fork(&rank),
        ["mixed", seed] => mixed(&rank, seed.parse().unwrap()),
        ["flood", what, count] => flood(&rank, what, count.parse().unwrap()),
        ["post-quietly"] => post_quietly(&rank),
        ["survive"] => survive(rank),
        ["shrink-once"] => shrink_once(rank),
        ["duplicate"] => {
            println!("running");
            await_word();
            rank.team.duplicate()?.ready()
        }
        ["engine"] => in_engine(&rank),
        ["steady", lens @ ..] => steady(&rank, lens),
        ["repeat", len] => repeat(&rank, len.parse().unwrap()),
        _ => panic!("no scenario {arguments:?}"),
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let Err(error) = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        println!("{:?} {:?}: {error}", error.kind(), error.rank());
        std::process::exit(1);
    }
}
