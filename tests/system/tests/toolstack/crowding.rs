//! The API under many streams, stalled connections and a burst of commands.

use std::net::TcpStream;
use std::sync::mpsc;

use system_harness::{DEADLINE, soak};
use xoar_api::{ConsoleChunk, ConsoleQuery, GuestAction, Route};
use xoar_client::{Client, Contexts};

use crate::{HOST, listed, xoar};

#[test]
fn streams_and_strangers_shut_nobody_out_and_a_burst_waits_its_turn() {
    let (streams, strangers, commands) = soak((48, 48, 48), (390, 600, 400));
    HOST.tiny_guest("watched").create(&[]).ok();
    let contexts = Contexts::load(HOST.home()).unwrap();
    let context = contexts.get(None).unwrap().clone();
    let client = move |context| Client::new(&context, DEADLINE).unwrap();

    let (opened, open) = mpsc::channel();
    let follow = |_| {
        let (client, opened) = (client(context.clone()), opened.clone());
        std::thread::spawn(move || {
            let mut query = ConsoleQuery { wait_ms: 10_000, ..Default::default() };
            loop {
                let chunk: ConsoleChunk =
                    client.call(&Route::ReadConsole("watched".into(), query)).unwrap();
                if query.serial.replace(chunk.serial).is_none() {
                    opened.send(()).unwrap();
                }
                query.offset = chunk.next_offset();
                if chunk.ended {
                    return;
                }
            }
        })
    };
    let followers = Vec::from_iter((0..streams).map(follow));
    (0..streams).for_each(|_| open.recv_timeout(DEADLINE).expect("a stream to open"));
    let _silent =
        Vec::from_iter((0..strangers).map(|_| TcpStream::connect(&context.address).unwrap()));
    assert!(listed("watched").is_some());

    std::thread::scope(|scope| {
        for _ in 0..commands {
            let pause = Route::GuestAction("watched".into(), GuestAction::Pause);
            let client = client(context.clone());
            scope.spawn(move || client.call::<()>(&pause).unwrap());
        }
    });
    assert_eq!(xoar("events --past").ok().matches("/v1/guests/watched/pause").count(), commands);

    xoar("destroy watched").ok();
    followers.into_iter().for_each(|follower| follower.join().unwrap());
}
