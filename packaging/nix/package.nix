{ lib, stdenv, glibc, meson, ninja, pkg-config, makeBinaryWrapper, cmocka
, http-parser, json_c, libarchive, libseccomp, libssh, libuv, libvirt, libxml2, openssl, systemdLibs
, bash, bubblewrap, coreutils, git, nix, qemu_kvm, virtiofsd
}:
let
  root = ../..;
  version = builtins.head (builtins.match ".*\n  version: '([^']+)'.*" (builtins.readFile (root + "/meson.build")));

  # Guests have no /nix/store of ours, so the helper is linked statically. It is built apart, because the static
  # C library would find its way into the other programs too.
  guest = stdenv.mkDerivation {
    pname = "agentbox-guest";
    inherit version;
    src = lib.fileset.toSource { inherit root; fileset = lib.fileset.unions [ ../../guest ../../proto ]; };
    buildInputs = [
      glibc.static
      (json_c.overrideAttrs (old: { cmakeFlags = old.cmakeFlags or [ ] ++ [ "-DBUILD_STATIC_LIBS=ON" ]; }))
    ];
    buildPhase = ''
      echo '#define VERSION "${version}"' >config.h
      $CC -std=gnu11 -D_GNU_SOURCE -O2 -I. -ffunction-sections -Wl,--gc-sections -static \
        $(find guest proto -name '*.c' | sort) -ljson-c -o agentbox-guest
    '';
    installPhase = "install -D agentbox-guest $out/bin/agentbox-guest";
  };

  tools = [ bash bubblewrap coreutils git libvirt nix qemu_kvm virtiofsd ];
in
stdenv.mkDerivation {
  pname = "agentbox";
  inherit version;
  src = lib.cleanSource root;

  nativeBuildInputs = [ meson ninja pkg-config makeBinaryWrapper ];
  buildInputs = [ http-parser json_c libarchive libseccomp libssh libuv libvirt libxml2 openssl systemdLibs cmocka ];

  mesonFlags = [ "-Dguest=${guest}/bin/agentbox-guest" ];
  mesonBuildType = "release";

  # The scripts under share/ run in guests, which have their own /bin/sh.
  dontPatchShebangs = true;

  # The user's own tools come first: their nix matches their Nix daemon.
  postFixup = "wrapProgram $out/bin/agentboxd --suffix PATH : ${lib.makeBinPath tools}";

  passthru = { inherit guest tools; };

  meta = {
    description = "Per-project sandboxes for coding agents";
    license = lib.licenses.mit;
    mainProgram = "agentbox";
    platforms = [ "x86_64-linux" "aarch64-linux" ];
  };
}
