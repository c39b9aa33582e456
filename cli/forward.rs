//! `creel forward`

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use creel_client::session::FrameWriter;
use creel_client::{Client, retrying};
use creel_common::ids::ContainerId;
use creel_common::problem::Code;
use creel_common::wire::Frame;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::app_name::Subject;
use crate::connection::Connection;
use crate::output;
use crate::terminal::next_frame;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Reach a port of a running container, such as a notebook's, from this machine
///
/// It prints the local address, which is on loopback, and goes on until Ctrl-C or the container's end.
#[derive(clap::Args)]
#[command(after_help = "Example: creel forward notebook 8888")]
pub struct Args {
    /// A container's ID, or an application of yours that has only one running
    container: Subject,
    /// A port that it listens on. The local one is the same if that is free, or is given as LOCAL:PORT
    #[arg(value_name = "PORT", value_parser = ports)]
    ports: (Option<u16>, u16),
    #[command(flatten)]
    connection: Connection,
}

fn ports(text: &str) -> Result<(Option<u16>, u16), &'static str> {
    let (local, port) =
        text.split_once(':').map_or((None, text), |(local, port)| (Some(local), port));
    let parsed =
        local.map(str::parse).transpose().ok().zip(port.parse().ok().filter(|port| *port > 0));
    parsed.ok_or("give a port such as 8888, or a local one and the container's, as in 9000:8888")
}

pub async fn run(Args { container, ports: (local, port), connection }: Args) -> Result<()> {
    let client = connection.client()?;
    let id = container.running(&client).await?;
    match client.forward(id, port).await {
        // It may still be starting.
        Err(error) if error.code() == Some(Code::InvalidParameter) => {
            output::note(format_args!("creel: {error}"))
        }
        tried => drop(tried?),
    }
    let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, local.unwrap_or(port))).await {
        Err(error)
            if local.is_none()
                && matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) =>
        {
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await
        }
        bound => bound,
    };
    let listener = listener.context("cannot listen on that local port")?;
    let address = listener.local_addr()?;
    match connection.json {
        true => {
            output::json(&serde_json::json!({"container": id, "port": port, "address": address}))?
        }
        false => output::line(format_args!("http://{address}"))?,
    }
    output::note(format_args!("creel: that leads to port {port} of {id}, until Ctrl-C"));
    let accept = async {
        loop {
            let (socket, client) = (listener.accept().await?.0, client.clone());
            tokio::spawn(async move {
                if let Err(error) = carry(&client, id, port, socket).await {
                    output::note(format_args!("creel: {error}"));
                }
            });
        }
    };
    let until_ended = async {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            if let Some(exit) = retrying(|| client.container(id), |_| ()).await?.exit() {
                bail!("{id} has ended: {exit}");
            }
        }
    };
    tokio::select! {
        failed = accept => failed,
        ended = until_ended => ended,
    }
}

async fn carry(
    client: &Client,
    id: ContainerId,
    port: u16,
    mut socket: TcpStream,
) -> Result<(), creel_client::Error> {
    let (mut frames, node) = tokio::io::split(client.forward(id, port).await?);
    let _ = socket.set_nodelay(true);
    let (node, (input, mut output)) = (FrameWriter::new(node), socket.split());
    let receive = async {
        loop {
            match next_frame(&mut frames).await.ok_or(ErrorKind::ConnectionAborted)? {
                Frame::Output(bytes) if bytes.is_empty() => return output.shutdown().await,
                Frame::Output(bytes) => output.write_all(&bytes).await?,
                _ => {}
            }
        }
    };
    // A reset, so that a reply that was cut short does not pass for a whole one.
    if tokio::try_join!(node.send_all(input, Frame::Input), receive).is_err() {
        let _ = socket.set_zero_linger();
    }
    Ok(())
}
