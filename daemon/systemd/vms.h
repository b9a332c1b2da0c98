#pragma once

/* Waits until the user's libvirt daemon, if there is one, has ended or the time is up. */
void session_libvirt_wait(int timeout_ms);
