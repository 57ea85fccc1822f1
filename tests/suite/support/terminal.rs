//! What a command shows only on a terminal.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::FromRawFd;
use std::process::Command;
use std::{ptr, thread};

use super::stand_in::succeed;

/// Runs it with its stderr on a terminal, and returns what was written there.
pub fn shown_by(command: &mut Command) -> String {
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: `openpty` gives two new descriptors, which the files then own.
    let (screen, mut terminal) = unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut terminal, ptr::null_mut(), ptr::null(), ptr::null()), 0);
        (File::from_raw_fd(screen), File::from_raw_fd(terminal))
    };
    let lines = BufReader::new(screen).lines().map_while(Result::ok).take_while(|line| line != "THE END");
    let reader = thread::spawn(|| lines.collect::<Vec<_>>().join("\n"));
    succeed(command.env("TERM", "xterm").stderr(terminal.try_clone().unwrap()));
    // Written after the command's output, so that reading ends even if there was none.
    writeln!(terminal, "THE END").unwrap();
    reader.join().unwrap()
}
